"""Reads a batch's files in as little processor time as their disk allows."""

import io
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np

from comex_fast.data.loading_lock import waiting

_FIRST_BYTES = 1 << 20
# A photo in the page cache takes about a quarter of this, and one on a disk takes longer.
_QUICK_SECONDS = 150e-6
_GRACE_SECONDS = 3e-3


class FileReader:
    def __init__(self, pool: Executor, workers: int) -> None:
        self.pool, self.workers = pool, workers
        self.local = threading.local()

    def read(self, paths: Sequence[str]) -> list[np.ndarray | None]:
        """Each file's bytes, or None if it cannot be read. They are valid until this thread's next call.

        Threads only fight over the GIL when files come from the page cache. So this thread reads for as long as they
        come quickly, and the pool then waits for the rest side by side.
        """
        if not hasattr(self.local, "buffers"):
            self.local.buffers = [_Buffer() for _ in range(1 + self.workers)]
        own, *others = self.local.buffers
        for buffer in self.local.buffers:
            buffer.used = 0

        contents: list[np.ndarray | None] = []
        deadline = time.perf_counter() + _GRACE_SECONDS
        while len(contents) < len(paths) and time.perf_counter() < deadline + len(contents) * _QUICK_SECONDS:
            contents.append(own.read(paths[len(contents)]))
        if rest := paths[len(contents) :]:
            length = -(-len(rest) // self.workers)
            shares = [rest[start : start + length] for start in range(0, len(rest), length)]
            with waiting():
                for share in self.pool.map(_Buffer.read_all, others, shares):
                    contents += share
        return contents


class _Buffer:
    """Memory that serves batch after batch, because fresh memory would be faulted in for each. It grows to fit."""

    def __init__(self) -> None:
        self.memory, self.used = np.empty(_FIRST_BYTES, np.uint8), 0

    def read_all(self, paths: Sequence[str]) -> list[np.ndarray | None]:
        return [self.read(path) for path in paths]

    def read(self, path: str) -> np.ndarray | None:
        while True:
            free = self.memory[self.used :]
            try:
                with io.FileIO(path) as file:
                    length = file.readinto(free.data)
            except OSError:
                return None
            if length < len(free):
                self.used += length
                return free[:length]
            # The files read so far keep the old memory alive for as long as they are needed.
            self.memory, self.used = np.empty(2 * len(self.memory), np.uint8), 0
