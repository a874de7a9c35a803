"""A finished run as a classifier of new pictures."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from comex_fast.data.colour import standardise
from comex_fast.data.crops import evaluation_crops
from comex_fast.data.pictures import upright_rgb
from comex_fast.data.torch_loader import cut
from comex_fast.files import write_csv
from comex_fast.hub import build_encoder
from comex_fast.method.model import Model
from comex_fast.results.predictions import Predictions
from comex_fast.run_folder import RunFolder

Picture = Image.Image | Tensor
_BATCH = 64


class Answer(NamedTuple):
    label: str
    kind: str
    """base or novel"""
    confidence: float


class Classifier:
    def __init__(self, path: str | Path, device: str | torch.device = "cpu") -> None:
        run = RunFolder(path)
        self.config, state = run.read_config(), run.read_model()
        self.base_names: list[str] = run.read_description()["base_classes"]
        self.model = Model(build_encoder(self.config.architecture.encoder, self.config.preprocessing), self.config)
        self.model.load_state_dict(state)
        self.model.to(device).eval()

    def predict(self, pictures: Picture | Iterable[Picture]) -> list[Answer]:
        """An answer for each PIL image or tensor [3, H, W], uint8 or from 0 to 1. [N, 3, H, W] counts as N."""
        is_single = isinstance(pictures, Image.Image) or (isinstance(pictures, Tensor) and pictures.ndim < 4)
        return list(self.stream([pictures] if is_single else pictures))  # type: ignore[arg-type, list-item]

    def stream(self, pictures: Iterable[Picture]) -> Iterator[Answer]:
        """As `predict`, holding only one batch of crops at a time."""
        crops = map(self._crop, pictures)
        while batch := list(islice(crops, _BATCH)):
            pixels = torch.from_numpy(np.stack(batch)).to(self.model.head_losses.device).permute(0, 3, 1, 2)
            with torch.no_grad():
                features = self.model.encoder(standardise(pixels, self.model.encoder.preprocessing))
            yield from answers(Predictions.of(self.model, features, self.config), self.model.best_head, self.base_names)

    def _crop(self, picture: Picture) -> np.ndarray:
        if isinstance(picture, Tensor) and picture.is_floating_point():
            picture = (picture * 255).round().clamp(0, 255).byte()
        image = upright_rgb(to_pil_image(picture) if isinstance(picture, Tensor) else picture)
        preprocessing = self.model.encoder.preprocessing
        crops = evaluation_crops(np.array([image.size]), preprocessing)
        return cut(np.array(image), crops.boxes[0, 0], crops.size, preprocessing.interpolation)


def answers(predictions: Predictions, head: int, base_names: Sequence[str]) -> Iterator[Answer]:
    for number, confidence in zip(
        predictions.agnostic[head].tolist(), predictions.confidence[head].tolist(), strict=True
    ):
        cluster = number - len(base_names)
        yield (
            Answer(base_names[number], "base", confidence)
            if cluster < 0
            else Answer(f"novel-{cluster}", "novel", confidence)
        )


def write_answers(path: Path, rows: Iterable[tuple[str, Answer]]) -> None:
    cells = ([name, answer.label, answer.kind, f"{answer.confidence:.4f}"] for name, answer in rows)
    write_csv(path, ["path", *Answer._fields], cells)
