"""The tokens of a frozen encoder's blocks on disk: one mapped file for each encoder and set of views, which only grows.

Beside it is the list of its images' digests. That is extended only once their tokens are on the disk, so a kill or a
full disk costs at most one batch.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from comex_fast.cache_folder import make_private
from comex_fast.errors import InputError

logger = logging.getLogger(__name__)
FOLDER = "tokens"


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
        with FileLock(self.lock), self.tokens.open("ab") as tokens, self.digests.open("ab") as listed:
            present = np.fromfile(self.digests, "<i8")[: self.tokens.stat().st_size // self.record.itemsize]
            tokens.truncate(len(present) * self.record.itemsize)
            listed.truncate(present.nbytes)
            distinct, firsts = np.unique(digests, return_index=True)
            missing, done = np.sort(firsts[~np.isin(distinct, present)]), 0
            self._check_room(len(missing), len(distinct))
            for records in encode(missing) if len(missing) else ():
                _append(tokens, records.astype(self.record.base))
                _append(listed, digests[missing[done : done + len(records)]].astype("<i8"))
                done += len(records)
            present = np.concatenate([present, digests[missing]])
            # torch takes no read-only array. Nothing writes to it.
            records = np.memmap(self.tokens, self.record, "r+", shape=len(present)).view(np.ndarray)
        order = present.argsort()
        return records, order[np.searchsorted(present, digests, sorter=order)]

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


def _append(file: IO[bytes], array: np.ndarray) -> None:
    file.write(array.tobytes())
    file.flush()
    os.fsync(file.fileno())
