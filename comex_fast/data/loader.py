"""The interface of every loader: rows of an image collection in, uint8 crops on the device out."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from comex_fast.bars import chore
from comex_fast.data.crops import Crops
from comex_fast.data.images import Images
from comex_fast.data.pictures import DECODING_ERRORS

logger = logging.getLogger(__name__)
Decoded = TypeVar("Decoded")


class Loader(ABC):
    sizes: np.ndarray
    """[n, 2]: the width and height that crops are drawn for."""
    damaged: set[int]
    """Rows that turned out unreadable. They load as plain grey."""
    prefetch: int
    """How many calls of `load` should run at once, in background threads."""

    @abstractmethod
    def load(self, rows: np.ndarray, groups: Sequence[Crops]) -> list[Tensor]:
        """One uint8 [V, N, 3, S, S], channels last, for each group of crops, all from one decode of each picture."""

    @abstractmethod
    def keep(self, rows: np.ndarray) -> None:
        """Decode these pictures now and keep as many as the memory budget allows."""


class DecodingLoader(Loader, Generic[Decoded]):
    """What the DALI and torch loaders share: Pillow's view of a file, the damaged list and the cache."""

    def __init__(
        self, images: Images, device: torch.device, interpolation: str, workers: int, prefetch: int, budget: float
    ) -> None:
        self.images, self.device, self.interpolation = images, device, interpolation
        self.sizes, self.damaged, self.prefetch = images.sizes, set(), prefetch
        self.workers, self.budget = workers, budget
        self.pool = ThreadPoolExecutor(workers)
        self.kept: dict[int, Decoded] = {}

    @abstractmethod
    def convert(self, picture: Image.Image) -> Decoded:
        """A picture in the form that this loader crops from."""

    def keep(self, rows: np.ndarray) -> None:
        # Kept at full size: a smaller copy would be resampled twice, and the blur would mark an image as novel.
        needed = np.cumsum(self.sizes[rows].astype(np.int64).prod(1) * 3)
        fitting = rows[needed <= self.budget].tolist()
        pictures = chore(self.pool.map(self.decoded, fitting), "decoding", len(fitting), unit="img")
        self.kept = dict(zip(fitting, pictures, strict=True))
        if len(fitting) < len(rows):
            logger.info(
                "Keeping %d of %d novel images decoded; all would need --cache-gb %.2f",
                len(fitting),
                len(rows),
                needed[-1] / 1e9,
            )

    def decoded(self, row: int) -> Decoded:
        return self.kept[row] if row in self.kept else self.convert(self._read(row))

    def _read(self, row: int) -> Image.Image:
        try:
            return self.images.read(row)
        except DECODING_ERRORS as error:
            if row not in self.damaged:
                self.damaged.add(row)
                logger.warning("Skipping %s: %s", self.images.paths[row], error)
            return Image.new("RGB", (8, 8), "grey")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
