"""Keeps what a user has typed into a file that a run writes again."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from comex_fast.files import replacing

logger = logging.getLogger(__name__)


@contextmanager
def keeping_edits(path: Path) -> Iterator[None]:
    """The block rewrites `path`. If the file is not as the run last wrote it, a numbered copy stays beside it."""
    record, copy = path.with_name(f".{path.name}.sha256"), None
    if path.exists() and not (record.exists() and record.read_bytes() == _digest(path)):
        names = (path.with_stem(f"{path.stem}-edited-{number}") for number in count(1))
        copy = next(name for name in names if not name.exists())
        with replacing(copy) as file:
            file.write(path.read_bytes())
    yield
    with replacing(record) as file:
        file.write(_digest(path))
    if copy and _digest(copy) == _digest(path):
        copy.unlink()
    elif copy:
        logger.warning("%s may have been edited, so it is kept as %s. Only corrections.csv is applied", path, copy.name)


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
