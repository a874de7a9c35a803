"""A finished run as a classifier of new pictures."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from comex_fast.data.colour import standardise
from comex_fast.data.crops import evaluation_crops
from comex_fast.data.pictures import upright_rgb
from comex_fast.data.torch_loader import cut
from comex_fast.errors import InputError
from comex_fast.inference.naming import Naming
from comex_fast.inference.predictor import Answer, Predictor, check_threshold
from comex_fast.method.model import build_model
from comex_fast.runs.folder import RunFolder

Picture = Image.Image | Tensor
_BATCH = 64


class Classifier:
    def __init__(self, path: str | Path, device: str | torch.device = "cpu") -> None:
        run = RunFolder(path)
        self.config = run.read_config()
        run.check_finished()
        naming = Naming.read(run.names, run.read_description()["base_classes"], self.config.data.classes.novel)
        self.model = build_model(self.config)
        run.load_model(self.model)
        self.predictor = Predictor(self.model.to(device), self.config, naming)

    @property
    def labels(self) -> list[str]:
        """Every label that it can answer: the base classes, then the novel ones."""
        return self.predictor.naming.labels

    def predict(self, pictures: Picture | Iterable[Picture], reject_below: float = 0.0) -> list[Answer]:
        """An answer for each PIL image or tensor [3, H, W], uint8 or from 0 to 1. [N, 3, H, W] counts as N."""
        is_single = isinstance(pictures, Image.Image | str) or (isinstance(pictures, Tensor) and pictures.ndim < 4)
        return list(self.stream([pictures] if is_single else pictures, reject_below))  # type: ignore[arg-type, list-item]

    def stream(self, pictures: Iterable[Picture], reject_below: float = 0.0) -> Iterator[Answer]:
        """As `predict`, holding only one batch of crops at a time."""
        check_threshold(reject_below)
        crops = map(self._crop, pictures)
        while batch := list(islice(crops, _BATCH)):
            pixels = torch.from_numpy(np.stack(batch)).to(self.model.device).permute(0, 3, 1, 2)
            with torch.no_grad():
                features = self.model.encoder(standardise(pixels, self.model.encoder.preprocessing))
            yield from self.predictor.answers(features, reject_below)

    def _crop(self, picture: Picture) -> np.ndarray:
        image = upright_rgb(picture if isinstance(picture, Image.Image) else _as_image(picture))
        preprocessing = self.model.encoder.preprocessing
        crops = evaluation_crops(np.array([image.size]), preprocessing)
        return cut(np.array(image), crops.boxes[0, 0], crops.size, preprocessing.interpolation)


def _as_image(pixels: Tensor) -> Image.Image:
    if not isinstance(pixels, Tensor):
        raise InputError(f"a picture must be a PIL image or a tensor, not {type(pixels).__name__}")
    if pixels.ndim != 3 or len(pixels) not in (1, 3, 4) or not pixels.numel():
        raise InputError(f"a picture's tensor must be [3, H, W], not {list(pixels.shape)}")
    if pixels.is_floating_point() and pixels.min() >= -0.01 and pixels.max() <= 1.01:
        pixels = (pixels.float() * 255).round().clamp(0, 255).byte()
    if pixels.dtype != torch.uint8:
        raise InputError("a picture's tensor must be uint8, or floats from 0 to 1; the classifier normalises it itself")
    return to_pil_image(pixels)
