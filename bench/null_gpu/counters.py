"""What has been asked of the null GPU."""

import ctypes
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from bench.null_gpu import LIBRARY

# In the order of streams.h.
_NAMES = ["kernels", "copies", "collectives", "syncs", "captures", "replays", "on_default_stream", "violations"]
_NAMES += ["captured_kernels", "bytes_to_host"]


def totals() -> Counter[str]:
    """Since the process began, over all its threads."""
    values = (ctypes.c_long * len(_NAMES)).in_dll(ctypes.CDLL(os.environ[LIBRARY]), "null_gpu_counters")
    return Counter(dict(zip(_NAMES, values[:], strict=True)))


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """The counter is filled when the block ends."""
    before, counts = totals(), Counter[str]()
    yield counts
    counts.update(totals() - before)
