"""Lists a folder's pictures with their sizes, and remembers the list until the folder changes."""

import hashlib
import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy

from comex_fast.data.images import Images
from comex_fast.data.pictures import Kind, is_picture_name, probe
from comex_fast.files import write_cache

_READING_THREADS = 8


def walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each visible folder at any depth, with its pictures' paths, in sorted order. Links are followed once."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(is_visible, folders))
        yield parent, [parent + os.sep + name for name in sorted(filter(is_picture_name, names))]


def is_visible(folder_name: str) -> bool:
    """False for the folders that operating systems, archivers and notebooks leave behind."""
    return not folder_name.startswith(".") and folder_name not in ("__MACOSX", "@eaDir")


def class_folders(folder: Path) -> list[str]:
    if not folder.is_dir():
        return []
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and is_visible(entry.name))


def index_folder(folder: Path, cache_dir: Path) -> Images:
    """Every picture under `folder`, damaged ones included."""
    folder = folder.absolute()
    cache = cache_dir / "index" / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.safetensors"
    stored = _read_if_current(cache)
    if stored is None:
        stored = _scan(folder)
        write_cache(cache, safetensors.numpy.save(stored))
    paths, facts = _unpack(stored["paths"]), stored["facts"].copy()
    # Mending a file in place does not change its folder's time.
    for row in np.flatnonzero(facts[:, 2] == Kind.DAMAGED):
        facts[row] = probe(paths[row])
    return Images(paths, facts[:, :2], facts[:, 2])


def _scan(folder: Path) -> dict[str, np.ndarray]:
    listing = dict(walk(folder))
    times = _times(list(listing))
    paths = [path for pictures in listing.values() for path in pictures]
    # Threads hide a cold or remote disk's latency. Parsing headers in them would only fight over the GIL.
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        pool.map(_read_ahead, (paths[start::_READING_THREADS] for start in range(_READING_THREADS)))
    facts = np.array([probe(path) for path in paths], np.int32).reshape(-1, 3)
    return {"folders": _pack(list(listing)), "times": times, "paths": _pack(paths), "facts": facts}


def _read_ahead(paths: list[str]) -> None:
    """Bring each file's first and last bytes into the system's cache."""
    for path in paths:
        with suppress(OSError), io.FileIO(path) as file:
            file.read(1)
            file.seek(-1, os.SEEK_END)
            file.read(1)


def _read_if_current(cache: Path) -> dict[str, np.ndarray] | None:
    with suppress(OSError, safetensors.SafetensorError):
        stored = safetensors.numpy.load(cache.read_bytes())
        if np.array_equal(_times(_unpack(stored["folders"])), stored["times"]):
            return stored
    return None


def _times(folders: list[str]) -> np.ndarray:
    # Unpacking an archive restores a folder's mtime but never its ctime; on Windows only mtime moves.
    stats = [Path(folder).stat() for folder in folders]
    return np.array([(stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats], np.int64)


def _pack(paths: list[str]) -> np.ndarray:
    return np.frombuffer(os.fsencode("".join(path + "\0" for path in paths)), np.uint8)


def _unpack(packed: np.ndarray) -> list[str]:
    return os.fsdecode(packed.tobytes()).split("\0")[:-1]
