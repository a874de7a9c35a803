"""Progress bars that redraw often on a terminal and seldom in a log file."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def redraw_seconds() -> float:
    return 0.2 if sys.stderr.isatty() else 15


def with_progress(items: Iterable[Item], description: str, total: int | None = None, **options: Any) -> Iterable[Item]:
    """A bar that shows only if the work takes a while, and goes when it is done."""
    return tqdm(items, description, total, leave=False, delay=2, mininterval=redraw_seconds(), **options)
