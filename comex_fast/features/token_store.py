"""The tokens of a frozen encoder's blocks on disk: one mapped file for each encoder and set of views, which only grows.

Beside it is the list of its images' digests and checksums. That is extended only once their tokens are on the disk, so
a kill or a full disk costs at most one batch. An image whose checksum fails gets a new record.
"""

import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import numpy as np

from comex_fast.errors import InputError
from comex_fast.io.cache_folder import make_private
from comex_fast.io.files import Turns

logger = logging.getLogger(__name__)
FOLDER = "tokens"
_ENTRY = np.dtype([("digest", "<i8"), ("checksum", "<i8")])


class TokenStore:
    def __init__(self, cache_dir: Path, key: str, record: np.dtype) -> None:
        """`record` is one image's array."""
        self.cache_dir, self.record = cache_dir, record
        self.tokens, self.digests, self.lock = (cache_dir / FOLDER / f"{key}.{end}" for end in ("bin", "ids", "lock"))

    def mapped(
        self, digests: np.ndarray, encode: Callable[[np.ndarray], Iterable[np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """All the records, and the place of each of these images among them.

        `encode` gets the positions in `digests` of those that the store lacks, and gives their records in batches.
        """
        self.tokens.parent.mkdir(0o700, parents=True, exist_ok=True)
        make_private(self.cache_dir)
        # Only these handles are used, so `cache --clear` may take the files' names away at any time.
        with Turns(self.lock), self.tokens.open("a+b") as tokens, self.digests.open("a+b") as listed:
            place_of, count = self._sound_records(tokens, listed, digests)
            distinct, firsts = np.unique(digests, return_index=True)
            missing, done = np.sort(firsts[~np.isin(distinct, list(place_of))]), 0
            self._check_room(len(missing), len(distinct))
            for records in encode(missing) if len(missing) else ():
                records, own = records.astype(self.record.base), digests[missing[done : done + len(records)]].tolist()
                _append(tokens, records)
                _append(listed, np.array(list(zip(own, map(_checksum, own, records), strict=True)), _ENTRY))
                done += len(records)
            place_of |= {digest: place for place, digest in enumerate(digests[missing].tolist(), count)}
            return self._map(tokens, count + done), np.array([place_of[digest] for digest in digests.tolist()])

    def _sound_records(self, tokens: IO[bytes], listed: IO[bytes], digests: np.ndarray) -> tuple[dict[int, int], int]:
        """The place of each of these images whose record has its checksum, and the number of all whole records."""
        count = min(tokens.seek(0, os.SEEK_END) // self.record.itemsize, listed.seek(0, os.SEEK_END) // _ENTRY.itemsize)
        tokens.truncate(count * self.record.itemsize)
        listed.truncate(count * _ENTRY.itemsize)
        if not count:
            return {}, 0
        listed.seek(0)
        entries, records = np.frombuffer(listed.read(), _ENTRY), self._map(tokens, count)
        places = np.flatnonzero(np.isin(entries["digest"], digests))
        wanted = zip(places.tolist(), entries[places].tolist(), strict=True)
        return {digest: place for place, (digest, own) in wanted if own == _checksum(digest, records[place])}, count

    def _map(self, tokens: IO[bytes], count: int) -> np.ndarray:
        """torch takes no read-only array. Nothing writes to it."""
        return np.memmap(tokens, self.record, "r+", shape=count).view(np.ndarray)

    def _check_room(self, missing: int, wanted: int) -> None:
        needed, free = missing * self.record.itemsize, shutil.disk_usage(self.tokens.parent).free
        logger.info(
            "The tokens of %d images take %.2f GB in %s, of which %.2f GB are new",
            *(wanted, wanted * self.record.itemsize / 1e9, self.tokens.parent, needed / 1e9),
        )
        if needed > free:
            raise InputError(
                f"the tokens need {needed / 1e9:.2f} GB more in {self.tokens.parent}, which has {free / 1e9:.2f} GB. "
                "Lower --token-gb, or choose another --cache-dir"
            )


def _checksum(digest: int, record: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(record).data, digest % 2**32)


def _append(file: IO[bytes], array: np.ndarray) -> None:
    file.write(array.tobytes())
    file.flush()
    os.fsync(file.fileno())
