"""Keeps what a user has typed into a file that a run writes again."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from comex_fast.io.files import is_as_written, keep_mode, note_as_written, remove_if_spare, replacing

logger = logging.getLogger(__name__)


@contextmanager
def keeping_edits(path: Path) -> Iterator[None]:
    """The block rewrites `path`. If the file is not as the run last wrote it, a numbered copy stays beside it."""
    copy = None
    if path.exists() and not is_as_written(path):
        names = (path.with_stem(f"{path.stem}-edited-{number}") for number in count(1))
        copy = next(name for name in names if not name.exists())
        with replacing(copy) as file:
            keep_mode(path, Path(file.name))
            file.write(path.read_bytes())
    yield
    note_as_written(path)
    if copy and not remove_if_spare(copy, [path]):
        logger.warning("%s may have been edited, so it is kept as %s. Only corrections.csv is applied", path, copy.name)
