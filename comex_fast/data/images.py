"""A numbered collection of pictures, in files, in a pack or in memory."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from PIL import Image

from comex_fast.data.decoding.pictures import read_picture, upright_rgb, why_unreadable
from comex_fast.data.decoding.probing import Kind, digest_of, holds
from comex_fast.data.decoding.workers import TINY_PIXELS, map_files, tiny_pixels
from comex_fast.data.pack import Pack
from comex_fast.io.progress_bars import with_progress

Fetch = Callable[[], Image.Image]
Named = tuple[str, int]
"""A picture's file name and digest."""


@dataclass(frozen=True)
class Images:
    paths: list[str]
    """For pictures that are not files, these are only names."""
    sizes: np.ndarray
    """[n, 2]: upright width and height."""
    kinds: np.ndarray
    """[n]: each picture's `Kind`."""
    digests: np.ndarray
    """[n] int64: each picture's identity, which follows from its content alone."""
    pixels: np.ndarray | None = None
    """[n, height, width, 3] uint8, for a data set that is one array."""
    fetches: list[Fetch | None] | None = None
    """How to get each picture that the caller holds. A file has None."""
    pack: Pack | None = None
    pack_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """[n] with a `pack`: each picture's row in it."""
    decoded: dict[int, np.ndarray] = field(default_factory=dict)
    """By digest, uint8 [H, W, 3]: the tiny pictures that the index has just read, and that need no second read."""

    @classmethod
    def in_pack(cls, pack: Pack, start: int, stop: int) -> Self:
        records = pack.records[start:stop]
        facts = records["size"], records["kind"].astype(np.int32), records["digest"]
        return cls(pack.names[start:stop], *facts, pack=pack, pack_rows=np.arange(start, stop))

    @classmethod
    def in_memory(cls, names: list[str], pixels: np.ndarray) -> Self:
        count, height, width, _ = pixels.shape
        digests = np.array([pixel_digest(picture) for picture in pixels], np.int64)
        return cls(names, np.tile([width, height], (count, 1)), np.full(count, Kind.UNUSUAL), digests, pixels)

    @classmethod
    def holding(cls, pictures: Sequence[Image.Image]) -> Self:
        """Upright pictures that are used once, and so need neither names nor identities."""
        count, sizes = len(pictures), np.array([picture.size for picture in pictures])
        fetches: list[Fetch | None] = [picture.copy for picture in pictures]
        return cls([""] * count, sizes, np.full(count, Kind.UNUSUAL), np.zeros(count, np.int64), fetches=fetches)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        pixels = [part.pixels for part in parts if part.pixels is not None]
        fetches = None
        if any(part.fetches for part in parts):
            fetches = [fetch for part in parts for fetch in part.fetches or [None] * len(part)]
        return cls(
            [path for part in parts for path in part.paths],
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.kinds for part in parts]),
            np.concatenate([part.digests for part in parts]),
            np.concatenate(pixels) if pixels else None,
            fetches,
            parts[0].pack,
            np.concatenate([part.pack_rows for part in parts]),
            {digest: pixels for part in parts for digest, pixels in part.decoded.items()},
        )

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(
            [self.paths[row] for row in rows.tolist()],
            self.sizes[rows],
            self.kinds[rows],
            self.digests[rows],
            None if self.pixels is None else self.pixels[rows],
            None if self.fetches is None else [self.fetches[row] for row in rows.tolist()],
            self.pack,
            self.pack_rows[rows] if self.pack else self.pack_rows,
            {digest: self.decoded[digest] for digest in self.digests[rows].tolist() if digest in self.decoded},
        )

    def leaving_out(self, pictures: Collection[Named]) -> Self:
        """With these pictures counted as damaged."""
        if not pictures:
            return self
        is_left_out = [self.named(row) in pictures for row in range(len(self))]
        return replace(self, kinds=np.where(is_left_out, Kind.DAMAGED, self.kinds))

    def readable(self, damaged: list[str], limit: int | None = None) -> Self:
        """The first pictures that can be read. The paths of all that cannot are added to `damaged`."""
        damaged += [self.paths[row] for row in np.flatnonzero(self.kinds == Kind.DAMAGED)]
        return self.take(np.flatnonzero(self.kinds != Kind.DAMAGED)[:limit])

    def file_name(self, row: int) -> str:
        return self.paths[row].rpartition(os.sep)[2]

    def named(self, row: int) -> Named:
        return self.file_name(row), int(self.digests[row])

    def is_file(self, row: int) -> bool:
        return self.pixels is None and not self.pack and not (self.fetches and self.fetches[row])

    def has_changed(self, row: int) -> bool:
        """Whether its file is no longer the one that was indexed."""
        return self.is_file(row) and not holds(self.paths[row], self.digests[row])

    def read(self, row: int, least: int | None = None) -> Image.Image:
        """In upright RGB, and reduced to a shorter side of no less than `least`."""
        if self.pixels is not None:
            return upright_rgb(Image.fromarray(self.pixels[row]), least)
        if self.fetches and (fetch := self.fetches[row]):
            return upright_rgb(fetch(), least)
        if self.pack and self.pack.pixels is not None:
            self.pack.check(self.pack_rows[[row]])
            return upright_rgb(Image.fromarray(self.pack.pixels[self.pack_rows[row]]), least)
        return read_picture(self.paths[row], least, self._packed_bytes(row))

    def tiny_pictures(self, cores: int) -> Iterator[tuple[int, np.ndarray]]:
        """The row and the uint8 [H, W, 3] of each tiny picture, in a file or packed as one, that decodes as indexed."""
        is_tiny = (self.sizes.astype(np.int64).prod(1) <= TINY_PIXELS) & (self.kinds != Kind.DAMAGED)
        is_packed_file, unread = self.pack is not None and self.pack.pixels is None, []
        for row in np.flatnonzero(is_tiny).tolist():
            if (known := self.decoded.get(int(self.digests[row]))) is not None:
                yield row, known
            elif is_packed_file or self.is_file(row):
                unread.append(row)
        paths, contents = [self.paths[row] for row in unread], [self._packed_bytes(row) for row in unread]
        pictures = map_files(tiny_pixels, paths, contents, cores=cores)
        for row, pixels in zip(with_progress(unread, "decoding", unit="img"), pictures, strict=True):
            if pixels is not None and [pixels.shape[1], pixels.shape[0]] == self.sizes[row].tolist():
                yield row, pixels

    def why_unreadable(self, row: int) -> str:
        return why_unreadable(self.paths[row], self._packed_bytes(row))

    def _packed_bytes(self, row: int) -> bytes | None:
        return self.pack.contents(self.pack_rows[[row]])[0].tobytes() if self.pack else None


def pixel_digest(pixels: np.ndarray) -> int:
    return digest_of(repr(pixels.shape).encode() + pixels.tobytes())
