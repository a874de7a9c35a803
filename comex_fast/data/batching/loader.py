"""The interface of every loader: rows of an image collection in, uint8 crops on the device out."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from comex_fast.data.batching.crops import Crops
from comex_fast.data.decoding.pictures import Unreadable, least_side, reduction
from comex_fast.data.images import Images
from comex_fast.errors import InputError
from comex_fast.settings.groups import Preprocessing

logger = logging.getLogger(__name__)
Decoded = TypeVar("Decoded")


class Loader(ABC):
    images: Images
    sizes: np.ndarray
    """[n, 2]: the width and height that crops are drawn for."""
    damaged: set[int]
    """Rows whose unchanged files turned out unreadable. They load as plain grey."""
    prefetch: int
    """How many calls of `load` should run at once, in background threads."""

    @abstractmethod
    def load(self, rows: np.ndarray, groups: Sequence[Crops]) -> list[Tensor]:
        """One uint8 [V, N, 3, S, S], channels last, for each group of crops, all from one decode of each picture."""

    def keep(self, rows: np.ndarray) -> None:  # noqa: B027 (a loader that decodes nothing has nothing to keep)
        """Decode these pictures now and keep as many as the memory budget allows."""

    def resident(self) -> Tensor | None:
        """Every picture as uint8 [n, 3, S, S], if all are small and on the device. A step then crops them itself."""
        return None

    def check_unchanged(self, rows: Iterable[int]) -> None:
        """A file's card or share may be away, and going on without it would be a silent loss."""
        for row in filter(self.images.has_changed, rows):
            advice = "Put it back, and the same command goes on"
            raise InputError(f"{self.images.paths[row]} has gone or changed since it was listed. {advice}")

    def arrange(self, rows: np.ndarray, start: int) -> np.ndarray:
        """The order in which the ranks can best load these rows, which stand in a batch from place `start` on."""
        return np.arange(len(rows))


class DecodingLoader(Loader, Generic[Decoded]):
    """What the loaders that read files share: Pillow's view of a file, the damaged list and the cache."""

    def __init__(
        self,
        images: Images,
        device: torch.device,
        preprocessing: Preprocessing,
        workers: int,
        prefetch: int,
        budget: float,
    ) -> None:
        self.images, self.device, self.interpolation = images, device, preprocessing.interpolation
        self.least_side = least_side(preprocessing.image_size)
        self.decoded_sizes = np.ceil(images.sizes / reduction(images.sizes, self.least_side)[:, None]).astype(np.int32)
        self.sizes, self.damaged, self.prefetch = images.sizes, set(), prefetch
        self.workers, self.budget = workers, budget
        self.pool = ThreadPoolExecutor(workers)
        self.kept: dict[int, Decoded] = {}

    def fitting(self, rows: np.ndarray) -> np.ndarray:
        """The first rows, as many as the budget can keep."""
        # Kept as decoded: a smaller copy would be resampled twice, and the blur would mark an image as novel.
        needed = np.cumsum(self.decoded_sizes[rows].astype(np.int64).prod(1) * 3)
        fitting = rows[needed <= self.budget]
        if len(fitting) < len(rows):
            logger.info(
                "Keeping %d of %d novel images decoded; all would need --cache-gb %.2f",
                len(fitting),
                len(rows),
                needed[-1] / 1e9,
            )
        return fitting

    def read(self, row: int) -> np.ndarray:
        """Pillow's uint8 [H, W, 3]."""
        with suppress(Unreadable):
            return np.array(self.images.read(row, self.least_side))
        self.check_unchanged([row])
        try:  # It may have been away only just now.
            return np.array(self.images.read(row, self.least_side))
        except Unreadable as error:
            if row not in self.damaged:
                self.damaged.add(row)
                logger.warning("Skipping %s: %s", self.images.paths[row], error)
            return np.full((8, 8, 3), 128, np.uint8)
