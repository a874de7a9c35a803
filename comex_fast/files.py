"""Writing files so that a crash or a full disk never leaves half of one, and a user's own file is never replaced."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import filelock

from comex_fast.errors import InputError

PARTIAL_SUFFIX = ".partial"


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
        raise InputError(refusal) from None
    with held:
        yield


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
    note_as_written(path)


def is_as_written(path: Path) -> bool:
    return _note(path).is_file() and _note(path).read_bytes() == _digest(path)


def note_as_written(path: Path) -> None:
    with replacing(_note(path)) as file:
        file.write(_digest(path))


def _note(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()
