"""Lets the loading threads run their Python one at a time, and overlap only where they wait.

A load makes about a thousand short calls that each release the GIL. Two loads at once would hand it over at most of
them, which adds half to the processor time of both.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_turn = threading.Lock()
_local = threading.local()


@contextmanager
def own_turn() -> Iterator[None]:
    with _turn:
        _local.has_turn = True
        try:
            yield
        finally:
            _local.has_turn = False


@contextmanager
def waiting() -> Iterator[None]:
    """Give up this thread's turn, if it has one, while it waits for a decoder, a disk or the device."""
    if not getattr(_local, "has_turn", False):
        yield
        return
    _turn.release()
    try:
        yield
    finally:
        _turn.acquire()
