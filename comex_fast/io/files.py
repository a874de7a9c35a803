"""Writing files so that a crash or a full disk never leaves half of one, and a user's own file is never replaced."""

import filecmp
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

import filelock

from comex_fast.errors import InputError

logger = logging.getLogger(__name__)
PARTIAL_SUFFIX = ".partial"
_QUIET_SECONDS = 3


@contextmanager
def replacing(path: Path, mode: str = "wb", *, durable: bool = True, **options: Any) -> Iterator[IO[Any]]:
    """Write beside `path`, and take its place and mode only once complete. `durable` also outlasts a power cut."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open(mode, **options) as file:
            keep_mode(path, partial)  # Before there is anything in it for others to read.
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def keep_mode(old: Path, new: Path) -> None:
    """There may be no old file, and some shares have no modes."""
    with suppress(OSError):
        shutil.copymode(old, new)


def remove_if_spare(file: Path, others: Iterable[Path]) -> bool:
    """Delete the file if one of the `others` is another real file with its content now. A link holds no content.

    Every file that may be a user's only copy is deleted through here.
    """
    filecmp.clear_cache()
    for other in others:
        with suppress(OSError):  # What cannot be read is no copy.
            if other.is_file() and not other.samefile(file) and filecmp.cmp(other, file, shallow=False):
                break
    else:
        if not file.is_symlink():
            return False
    file.unlink()
    return True


def remove_abandoned(folder: Path) -> None:
    """Delete what `replacing` was writing there when its process was killed. Hold the folder's lock."""
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        if re.search(rf"\.\d+\{PARTIAL_SUFFIX}$", path.name):
            path.unlink()


@contextmanager
def exclusively(lock: Path, refusal: str) -> Iterator[None]:
    """Keep other processes out of this block. The lock ends with its process."""
    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{refusal}. {_if_stale(lock)}") from None
    except OSError as error:
        raise OSError(error.errno, f"cannot lock {lock}: {error.strerror}") from error
    with held:
        yield


class Turns:
    """A lock that waits, and says so if that takes long. A thread that holds it may take it again."""

    def __init__(self, lock: Path) -> None:
        self.path, self.lock = lock, filelock.FileLock(lock, is_singleton=True)

    def __enter__(self) -> None:
        try:
            self.lock.acquire(_QUIET_SECONDS)
        except filelock.Timeout:
            logger.warning("Waiting for another process to release its lock. %s", _if_stale(self.path))
            self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()


def _if_stale(lock: Path) -> str:
    """On a share without `flock`, a lock is only a file, and outlives a process that was killed on another node."""
    return f"If that process has ended, delete {lock}"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def write_json(path: Path, value: Any) -> None:
    with replacing(path, "w", encoding="utf-8") as file:
        file.write(json.dumps(value, indent=2) + "\n")


def check_replaceable(path: Path) -> None:
    """Refuse a place that cannot be written, and a file that is not as comex-fast wrote it."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file")
    check_place(path)
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_as_written(path))):
        raise InputError(
            f"{path} is not as comex-fast wrote it, so it is left alone. Delete it, or choose another name"
        )


def check_place(path: Path) -> None:
    if not next(folder for folder in path.absolute().parents if folder.exists()).is_dir():
        raise InputError(f"{path} cannot be written, because a file is in its way")


@contextmanager
def own_output(path: Path) -> Iterator[None]:
    """The block writes `path`, which lies among a user's files. It may do so again for as long as nobody else has."""
    check_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    yield
    _note_as_written(path)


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
    _note_as_written(path)
    if copy and not remove_if_spare(copy, [path]):
        logger.warning("%s may have been edited, so it is kept as %s. Only corrections.csv is applied", path, copy.name)


def is_as_written(path: Path) -> bool:
    return _note(path).is_file() and _note(path).read_bytes() == _digest(path)


def _note_as_written(path: Path) -> None:
    with replacing(_note(path)) as file:
        file.write(_digest(path))


def _note(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
