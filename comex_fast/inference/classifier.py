"""A finished run as a classifier of new pictures."""

import copy
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from comex_fast.data.datasets import Picture, as_image
from comex_fast.data.images import Images
from comex_fast.data.pictures import Unreadable, least_side, read_picture, upright_rgb
from comex_fast.data.torch_loader import TorchLoader
from comex_fast.discovery.familiarity import Familiarity
from comex_fast.errors import InputError
from comex_fast.features.encoding import BATCH, encode
from comex_fast.inference.naming import Naming
from comex_fast.inference.predictor import Answer, Predictor, check_count, check_thresholds
from comex_fast.machine.process import Machine
from comex_fast.machine.runtime import Runtime
from comex_fast.machine.world import World
from comex_fast.method.model import build_model
from comex_fast.runs.folder import RunFolder


class Classifier:
    def __init__(self, path: str | Path, device: str | torch.device = "cpu", encoder: nn.Module | None = None) -> None:
        run = RunFolder(path)
        self.config = run.read_config()
        run.check_finished()
        naming = Naming.read(run.names, run.read_description()["base_classes"], run.count_clusters())
        with torch.random.fork_rng([]):
            self.model = build_model(self.config, copy.deepcopy(encoder))
        run.load_model(self.model)
        self.predictor = Predictor(self.model.to(device), self.config, naming)
        self.scorer = run.read_familiarity()

    @property
    def labels(self) -> list[str]:
        """Every label that it can answer: the base classes, then the novel ones."""
        return self.predictor.naming.labels

    def predict(
        self, pictures: Picture | Iterable[Picture], reject_below: float = 0.0, reject_unfamiliar: float = 0.0
    ) -> list[Answer]:
        """An answer for each path, PIL image or tensor [3, H, W], uint8 or from 0 to 1. [N, 3, H, W] counts as N.

        It is rejected if its confidence is below `reject_below`, or its `familiarity` below `reject_unfamiliar`.
        """
        return list(self.stream(_as_many(pictures), reject_below, reject_unfamiliar))

    def top_k(
        self, pictures: Picture | Iterable[Picture], k: int, reject_below: float = 0.0, reject_unfamiliar: float = 0.0
    ) -> list[list[Answer]]:
        """For each picture, its `k` likeliest answers in order, or all of them if there are fewer labels."""
        return list(self.stream_top_k(_as_many(pictures), k, reject_below, reject_unfamiliar))

    def familiarity(self, pictures: Picture | Iterable[Picture]) -> list[float]:
        """For each picture, the share of the run's own images that are less like its classes than that picture is."""
        scorer = self._required_scorer()
        return [score for features in self._batches(_as_many(pictures)) for score in scorer(features).tolist()]

    def stream(
        self, pictures: Iterable[Picture], reject_below: float = 0.0, reject_unfamiliar: float = 0.0
    ) -> Iterator[Answer]:
        """As `predict`, holding only one batch of reduced pictures at a time."""
        return (answers[0] for answers in self.stream_top_k(pictures, 1, reject_below, reject_unfamiliar))

    def stream_top_k(
        self, pictures: Iterable[Picture], k: int, reject_below: float = 0.0, reject_unfamiliar: float = 0.0
    ) -> Iterator[list[Answer]]:
        check_thresholds(reject_below, reject_unfamiliar)
        check_count(k)
        scorer = self._required_scorer() if reject_unfamiliar else None
        for features in self._batches(pictures):
            scores = scorer(features).tolist() if scorer else [1.0] * len(features)
            for answers, score in zip(self.predictor.ranked_answers(features, k, reject_below), scores, strict=True):
                yield [answer.rejected() for answer in answers] if score < reject_unfamiliar else answers

    def _required_scorer(self) -> Familiarity:
        if self.scorer is None:
            raise InputError("this run has no familiarity score; train it again with --labelled or --survey")
        return self.scorer

    def _batches(self, pictures: Iterable[Picture]) -> Iterator[Tensor]:
        reduced = map(self._reduced, pictures)
        while batch := list(islice(reduced, BATCH)):
            yield self._features(Images.holding(batch))

    def _reduced(self, picture: Picture) -> Image.Image:
        least = least_side(self.config.preprocessing.image_size)
        if not isinstance(picture, str | os.PathLike):
            # A copy without metadata: the caller may close or reuse the image, and it must not be turned twice.
            return Image.fromarray(np.asarray(upright_rgb(as_image(picture), least)))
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


def _as_many(pictures: Any) -> Iterable[Picture]:
    is_one_array = isinstance(pictures, Tensor | np.ndarray) and pictures.ndim < 4
    return [pictures] if is_one_array or isinstance(pictures, Image.Image | str | os.PathLike) else pictures
