"""A numbered collection of pictures, in files or in memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from comex_fast.data.pictures import Kind, read_picture


@dataclass(frozen=True)
class Images:
    paths: list[str]
    """For pictures in memory these are only names."""
    sizes: np.ndarray
    """[n, 2]: upright width and height."""
    kinds: np.ndarray
    """[n]: each file's `pictures.Kind`."""
    pixels: np.ndarray | None = None
    """[n, height, width, 3] uint8, where there are no files."""

    @classmethod
    def in_memory(cls, names: list[str], pixels: np.ndarray) -> Self:
        count, height, width, _ = pixels.shape
        return cls(names, np.tile([width, height], (count, 1)), np.full(count, Kind.UNUSUAL), pixels)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        pixels = [part.pixels for part in parts if part.pixels is not None]
        return cls(
            [path for part in parts for path in part.paths],
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.kinds for part in parts]),
            np.concatenate(pixels) if pixels else None,
        )

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: np.ndarray) -> Self:
        pixels = None if self.pixels is None else self.pixels[rows]
        return type(self)([self.paths[row] for row in rows.tolist()], self.sizes[rows], self.kinds[rows], pixels)

    def readable(self, damaged: list[str], limit: int | None = None) -> Self:
        """The first pictures that can be read. The paths of all that cannot are added to `damaged`."""
        damaged += [self.paths[row] for row in np.flatnonzero(self.kinds == Kind.DAMAGED)]
        return self.take(np.flatnonzero(self.kinds != Kind.DAMAGED)[:limit])

    def file_name(self, row: int) -> str:
        return self.paths[row].rpartition(os.sep)[2]

    def read(self, row: int) -> Image.Image:
        return read_picture(self.paths[row]) if self.pixels is None else Image.fromarray(self.pixels[row])
