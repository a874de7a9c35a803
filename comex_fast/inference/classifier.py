"""A finished run as a classifier of new pictures."""

import copy
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from comex_fast.data.batching.torch_loader import TorchLoader
from comex_fast.data.decoding.pictures import Unreadable, least_side, read_picture, upright_rgb
from comex_fast.data.finding.datasets import Picture, as_image, as_many
from comex_fast.data.images import Images
from comex_fast.errors import InputError
from comex_fast.features.encoding import BATCH, encode
from comex_fast.inference.naming import Classes, Naming
from comex_fast.inference.predictor import Answer, Predictor, check_count, check_thresholds
from comex_fast.inference.recognising import read_recognition
from comex_fast.machine.process import Machine
from comex_fast.machine.runtime import Runtime
from comex_fast.machine.world import World
from comex_fast.methods.model import encoder_for, finished_model
from comex_fast.runs.folder import RunFolder


class Classifier:
    def __init__(self, path: str | Path, device: str | torch.device = "cpu", encoder: nn.Module | None = None) -> None:
        run = RunFolder(path)
        self.config = run.read_config()
        run.check_finished()
        with torch.random.fork_rng([]):
            self.model = finished_model(encoder_for(self.config, copy.deepcopy(encoder)), self.config)
        run.load_model(self.model)
        classes = Classes(run.read_description()["base_classes"], run.count_clusters())
        labels = classes.labels_in(run)
        recognition = read_recognition(run, self.model, labels)
        # A review may have made classes since the classifier was fitted.
        is_in_use = [True] * sum(self.config.data.classes) if recognition is None else recognition.is_in_use.tolist()
        naming = Naming.of(labels[: len(is_in_use)], len(classes.base_names), is_in_use)
        self.predictor = Predictor(self.model, self.config, naming, recognition).to(device)

    @property
    def labels(self) -> list[str]:
        """Every label that it can answer: the base classes, then the novel ones."""
        return self.predictor.naming.labels

    def predict(
        self, pictures: Picture | Iterable[Picture], reject_below: float = 0.0, reject_unfamiliar: float | None = None
    ) -> list[Answer]:
        """An answer for each path, PIL image or tensor [3, H, W], uint8 or from 0 to 1. [N, 3, H, W] counts as N.

        It is rejected if its confidence is below `reject_below`, or its `familiarity` below `reject_unfamiliar`.
        A run on photos has a default for the second, and 0 turns that off.
        """
        return list(self.stream(as_many(pictures), reject_below, reject_unfamiliar))

    def top_k(
        self,
        pictures: Picture | Iterable[Picture],
        k: int,
        reject_below: float = 0.0,
        reject_unfamiliar: float | None = None,
    ) -> list[list[Answer]]:
        """For each picture, its `k` likeliest answers in order, or all of them if there are fewer labels."""
        return list(self.stream_top_k(as_many(pictures), k, reject_below, reject_unfamiliar))

    def familiarity(self, pictures: Picture | Iterable[Picture]) -> list[float]:
        """For each picture, the share of new pictures of the run's classes that fit those worse than it does."""
        scores = map(self.predictor.familiarity, self.features(as_many(pictures)))
        return [score for batch in scores for score in batch.tolist()]

    def stream(
        self, pictures: Iterable[Picture], reject_below: float = 0.0, reject_unfamiliar: float | None = None
    ) -> Iterator[Answer]:
        """As `predict`, holding only one batch of reduced pictures at a time."""
        return (answers[0] for answers in self.stream_top_k(pictures, 1, reject_below, reject_unfamiliar))

    def stream_top_k(
        self, pictures: Iterable[Picture], k: int, reject_below: float = 0.0, reject_unfamiliar: float | None = None
    ) -> Iterator[list[Answer]]:
        check_thresholds(reject_below, reject_unfamiliar)
        check_count(k)
        for features in self.features(pictures):
            yield from self.predictor.ranked_answers(features, k, reject_below, reject_unfamiliar)

    def features(self, pictures: Iterable[Picture]) -> Iterator[Tensor]:
        """The encoder's, a batch at a time."""
        reduced = map(self._reduced, pictures)
        while batch := list(islice(reduced, BATCH)):
            yield self._features(Images.holding(batch))

    def _reduced(self, picture: Picture) -> Image.Image:
        least = least_side(self.config.preprocessing.image_size)
        if not isinstance(picture, str | os.PathLike):
            return upright_rgb(as_image(picture), least)
        try:
            return read_picture(Path(picture), least)
        except Unreadable as error:
            raise InputError(f"cannot read {picture}: {error}") from error

    def _features(self, images: Images) -> Tensor:
        encoder, device = self.model.encoder, self.model.device
        runtime = Runtime(device, "fp32", "torch", "torch", compile=False, cuda_graph=False, workers=1)
        loader = TorchLoader(images, device, encoder.preprocessing, runtime.workers, prefetch=0, budget=0)
        batches = encode(encoder, loader, np.arange(len(images)), Machine(runtime, World()))
        return torch.cat([features[:, 0] for _, features in batches])
