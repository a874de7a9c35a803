"""Reads many files on all cores. The worker processes import this module, so it imports no torch."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from joblib.externals import loky  # Unlike the standard library's, its processes do not run the caller's script again.
from PIL import Image

from comex_fast.data.decoding.pictures import Unreadable, read_picture
from comex_fast.data.decoding.probing import Kind, digest_of, file_digest, probe

TINY_PIXELS = 64 * 64
"""Up to here a picture costs mostly Python, which threads cannot share out, and little memory to keep."""
# A process takes about as long to start as to read this many tiny files.
_FILES_FOR_A_PROCESS = 1000
_FILES_IN_A_TASK = 128
_THREADS = 8
_BYTES_IN_ONE_READ = 1 << 20
Result = TypeVar("Result")


class Examined(NamedTuple):
    width: int = 0
    height: int = 0
    kind: Kind = Kind.DAMAGED
    digest: int = 0
    pixels: np.ndarray | None = None


def map_files(read: Callable[..., Result], *arguments: Sequence[Any], cores: int) -> Iterator[Result]:
    """`map(read, *arguments)`: in processes if there are enough files to repay their start, and else in threads."""
    processes = min(cores, len(arguments[0]) // _FILES_FOR_A_PROCESS)
    if processes > 1 and not multiprocessing.current_process().daemon:  # A daemon may have no children.
        pool = loky.ProcessPoolExecutor(
            processes, initializer=_start, initargs=(Image.MAX_IMAGE_PIXELS, os.getpid()), env={"OMP_NUM_THREADS": "1"}
        )
    else:
        pool = ThreadPoolExecutor(_THREADS)
    with pool:
        yield from pool.map(read, *arguments, chunksize=_FILES_IN_A_TASK)


def examine(path: str, decodes: bool) -> Examined:
    """What the index holds of a file. With `decodes`, a tiny picture's pixels come from the same read."""
    file = Path(path)
    with suppress(OSError):
        content = file.read_bytes() if file.is_file() and file.stat().st_size <= _BYTES_IN_ONE_READ else None
        width, height, kind = probe(path, content)
        if kind != Kind.DAMAGED:
            digest = file_digest(path) if content is None else digest_of(content)
            pixels = tiny_pixels(path, content) if decodes and width * height <= TINY_PIXELS else None
            return Examined(width, height, kind, digest, pixels)
    return Examined()


def tiny_pixels(path: str, content: bytes | None) -> np.ndarray | None:
    """uint8 [H, W, 3]. None leaves the file to a loader, which tells a damaged one from one that is away."""
    with suppress(Unreadable):
        return np.array(read_picture(path, None, content))
    return None


def _start(most_pixels: int | None, caller: int) -> None:
    Image.MAX_IMAGE_PIXELS = most_pixels  # A new process does not inherit the caller's limit.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to handle.
    threading.Thread(target=_end_with, args=(caller,), daemon=True).start()


def _end_with(caller: int) -> None:
    """If the caller is killed, its workers would wait for their next task for ever."""
    while os.getppid() == caller:
        time.sleep(1)
    os._exit(1)
