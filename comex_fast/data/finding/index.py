"""Lists pictures with their sizes and identities, and remembers those for as long as each file is unchanged."""

import hashlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy

from comex_fast.cache_folder import make_private
from comex_fast.data.decoding.probing import Kind, file_digest, probe
from comex_fast.data.file_names import holds_previews, is_listed_file, is_listed_folder, pack_names, unpack_names
from comex_fast.data.images import Images
from comex_fast.errors import InputError, some_of
from comex_fast.files import replacing
from comex_fast.progress_bars import with_progress

logger = logging.getLogger(__name__)
NO_CLASS_FOLDER = "it lies in no class folder"
_READING_THREADS = 8
_DEEPEST = 100
_RUN_MARKS = {"config.json", "images.safetensors"}
_RUN_FILES = re.compile(r".*\.(safetensors|pt|cp|onnx|sqlite|jsonl|html)|tensorboard|wandb")
# A file's record: four numbers that change when it does, and then what reading it showed.
_STAMP, _SIZE, _KIND, _DIGEST, _COLUMNS = slice(0, 4), slice(4, 6), 6, 7, 8


def walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each listed folder at any depth, with its listed files' paths, in sorted order. Links are followed once.

    A folder of previews, or one that cannot be read, comes last as if it were a file, and so is reported as skipped.
    """
    seen, refused, waiting = set(), [], [(os.fspath(folder), 0)]
    while waiting:  # os.walk recurses, which fails on deep folders.
        parent, depth = waiting.pop()
        if (real := os.path.realpath(parent)) in seen:
            continue
        seen.add(real)
        if depth > _DEEPEST:
            raise InputError(f"{folder} has folders nested over {_DEEPEST} deep; does something copy it into itself?")
        try:
            folders, names = _entries(parent)
        except OSError:
            refused.append(parent)
            continue
        inner = [parent + os.sep + name for name in folders]
        if previews := [path for path in inner if holds_previews(path, names)]:
            logger.warning("These hold a program's previews, and are left out: %s", some_of(previews))
        refused += previews
        waiting += [(path, depth + 1) for path in reversed(inner) if path not in previews]
        yield parent, [parent + os.sep + name for name in names]
    if refused:
        yield str(folder), refused


def _entries(folder: str | Path) -> tuple[list[str], list[str]]:
    """The names of its listed folders and files, each in order. What a run has written there is never input."""
    with os.scandir(folder) as found:
        is_folder = {entry.name: _is_folder(entry) for entry in found}
    own = _RUN_FILES if is_folder.keys() >= _RUN_MARKS else None
    names = sorted(name for name in is_folder if not (own and own.fullmatch(name)))
    folders = [name for name in names if is_folder[name] and is_listed_folder(name)]
    return folders, [name for name in names if not is_folder[name] and is_listed_file(name)]


def _is_folder(entry: os.DirEntry) -> bool:
    with suppress(OSError):  # A link may lead in a ring.
        return entry.is_dir()
    return False


def class_folders(folder: Path) -> list[str]:
    return [name for name in _entries(folder)[0] if not _is_only_a_run(folder / name)] if folder.is_dir() else []


def _is_only_a_run(folder: Path) -> bool:
    return all(os.path.exists(folder / name) for name in _RUN_MARKS) and _entries(folder) == ([], [])  # noqa: PTH110


def list_files(folder: Path) -> list[str]:
    """The absolute path of every listed file under `folder`."""
    return [path for _, paths in walk(folder.absolute()) for path in paths]


def loose_files(folder: Path) -> list[str]:
    """The absolute paths of the listed files that lie beside its class folders."""
    return [str(folder.absolute() / name) for name in _entries(folder)[1]]


def index_folder(folder: Path, cache_dir: Path) -> Images:
    """Every picture under `folder`, damaged ones included."""
    return index_files(list_files(folder), cache_dir)


def index_files(paths: Sequence[str], cache_dir: Path) -> Images:
    """These absolute paths, in their order."""
    with suppress(OSError):  # Without a writable cache, the next run is only slower.
        make_private(cache_dir)
        index_place(cache_dir).mkdir(0o700, exist_ok=True)
    rows_in: dict[str, list[int]] = defaultdict(list)
    for row, path in enumerate(paths):
        rows_in[path.rpartition(os.sep)[0]].append(row)
    records = np.zeros((len(paths), _COLUMNS), np.int64)
    for folder, rows in rows_in.items():
        cache = index_place(cache_dir) / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.3.safetensors"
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
            records[stale, _SIZE.start :] = list(with_progress(examined, "indexing", len(stale), unit="img"))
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
    with suppress(OSError), replacing(cache, durable=False) as file:
        file.write(safetensors.numpy.save({"paths": pack_names(paths), "records": records}))
