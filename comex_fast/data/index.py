"""Lists pictures with their sizes and identities, and remembers those for as long as each file is unchanged."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy

from comex_fast.bars import chore
from comex_fast.data.file_names import is_listed_file, is_listed_folder
from comex_fast.data.images import Images
from comex_fast.data.probing import Kind, file_digest, probe
from comex_fast.files import write_cache

_READING_THREADS = 8
# A file's record: four numbers that change when it does, and then what reading it showed.
_STAMP, _SIZE, _KIND, _DIGEST, _COLUMNS = slice(0, 4), slice(4, 6), 6, 7, 8


def walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each listed folder at any depth, with its listed files' paths, in sorted order. Links are followed once.

    A folder that cannot be read comes last, as if it were a file, so that it is reported with the damaged ones.
    """
    seen, refusals = set(), list[OSError]()
    for parent, folders, names in os.walk(folder, onerror=refusals.append, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(is_listed_folder, folders))
        yield parent, [parent + os.sep + name for name in sorted(filter(is_listed_file, names))]
    if refusals:
        yield str(folder), [os.fspath(error.filename) for error in refusals]


def class_folders(folder: Path) -> list[str]:
    if not folder.is_dir():
        return []
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and is_listed_folder(entry.name))


def index_folder(folder: Path, cache_dir: Path) -> Images:
    """Every picture under `folder`, damaged ones included."""
    return index_files([path for _, paths in walk(folder.absolute()) for path in paths], cache_dir)


def index_files(paths: Sequence[str], cache_dir: Path) -> Images:
    """These absolute paths, in their order."""
    rows_in: dict[str, list[int]] = defaultdict(list)
    for row, path in enumerate(paths):
        rows_in[path.rpartition(os.sep)[0]].append(row)
    records = np.zeros((len(paths), _COLUMNS), np.int64)
    for folder, rows in rows_in.items():
        cache = index_place(cache_dir) / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.2.safetensors"
        records[rows] = _records([paths[row] for row in rows], cache)
    sizes, kinds = records[:, _SIZE].astype(np.int32), records[:, _KIND].astype(np.int32)
    return Images(list(paths), sizes, kinds, records[:, _DIGEST].copy())


def index_place(cache_dir: Path) -> Path:
    return cache_dir / "index"


def _records(paths: list[str], cache: Path) -> np.ndarray:
    """[n, _COLUMNS] for files of one folder. Only new, changed and damaged files are read."""
    stored_paths, stored = _read_cache(cache)
    place_of = {path: place for place, path in enumerate(stored_paths)}
    blank = np.zeros((1, _COLUMNS), np.int64)
    before = np.concatenate([stored, blank])[[place_of.get(path, -1) for path in paths]]

    records = before.copy()
    records[:, _STAMP] = [_stamp(path) for path in paths]
    has_changed = (records[:, _STAMP] != before[:, _STAMP]).any(1)
    if stale := np.flatnonzero(has_changed | (records[:, _KIND] == Kind.DAMAGED)).tolist():
        with ThreadPoolExecutor(_READING_THREADS) as pool:
            examined = pool.map(_examine, [paths[row] for row in stale])
            records[stale, _SIZE.start :] = list(chore(examined, "indexing", len(stale), unit="img"))
    if not np.array_equal(records, before):
        others = [path for path in place_of.keys() - set(paths) if os.path.lexists(path)]
        _write_cache(cache, paths + others, np.concatenate([records, stored[[place_of[path] for path in others]]]))
    return records


def _stamp(path: str) -> tuple[int, int, int, int]:
    """Copying a file can restore its mtime, but never its ctime. On Windows, only the mtime moves."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (a hot path)
    except OSError:
        return 0, 0, 0, 0
    return stat.st_size, stat.st_mtime_ns % 2**63, stat.st_ctime_ns % 2**63, stat.st_ino % 2**63


def _examine(path: str) -> tuple[int, int, int, int]:
    width, height, kind = probe(path)
    if kind != Kind.DAMAGED:
        with suppress(OSError):
            return width, height, kind, file_digest(path)
    return 0, 0, Kind.DAMAGED, 0


def _read_cache(cache: Path) -> tuple[list[str], np.ndarray]:
    try:
        stored = safetensors.numpy.load(cache.read_bytes())
    except (OSError, safetensors.SafetensorError):
        return [], np.zeros((0, _COLUMNS), np.int64)
    return unpack_names(stored["paths"]), stored["records"]


def _write_cache(cache: Path, paths: list[str], records: np.ndarray) -> None:
    write_cache(cache, safetensors.numpy.save({"paths": pack_names(paths), "records": records}))


def pack_names(names: list[str]) -> np.ndarray:
    return np.frombuffer(os.fsencode("".join(name + "\0" for name in names)), np.uint8)


def unpack_names(packed: np.ndarray) -> list[str]:
    return os.fsdecode(packed.tobytes()).split("\0")[:-1]
