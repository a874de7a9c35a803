"""Lists pictures with their sizes and identities, and remembers those for as long as each file is unchanged."""

import hashlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import joblib
import numpy as np
import safetensors.numpy

from comex_fast.data.decoding.probing import Kind
from comex_fast.data.decoding.workers import Examined, examine, map_files
from comex_fast.data.file_names import holds_previews, is_listed_file, is_listed_folder, pack_names, unpack_names
from comex_fast.data.images import Images
from comex_fast.errors import InputError, some_of
from comex_fast.io.cache_folder import make_private
from comex_fast.io.files import replacing
from comex_fast.io.progress_bars import with_progress

logger = logging.getLogger(__name__)
NO_CLASS_FOLDER = "it lies in no class folder"
# Tiny pictures are kept from the index's read only up to this many, which take at most 3 GB.
_MOST_DECODED = 250_000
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
    """These absolute paths, in their order. Only new, changed and damaged files are read."""
    with suppress(OSError):  # Without a writable cache, the next run is only slower.
        make_private(cache_dir)
        index_place(cache_dir).mkdir(0o700, exist_ok=True)
    rows_in: dict[str, list[int]] = defaultdict(list)
    for row, path in enumerate(paths):
        rows_in[path.rpartition(os.sep)[0]].append(row)
    folders = [
        _FolderIndex(folder, [paths[row] for row in rows], cache_dir)
        for folder, rows in with_progress(rows_in.items(), "listing", unit="folder")
    ]

    stale = [folder.paths[place] for folder in folders for place in folder.stale]
    records, decoded = np.zeros((len(paths), _COLUMNS), np.int64), {}
    with closing(_examined(stale)) as examined:
        for folder, rows in zip(folders, rows_in.values(), strict=True):
            for place in folder.stale:
                width, height, kind, digest, pixels = next(examined)
                folder.records[place, _SIZE.start :] = width, height, kind, digest
                if pixels is not None:
                    decoded[digest] = pixels
            folder.save()  # At once, so that a run that is stopped keeps what it has read.
            records[rows] = folder.records
    sizes, kinds = records[:, _SIZE].astype(np.int32), records[:, _KIND].astype(np.int32)
    return Images(list(paths), sizes, kinds, records[:, _DIGEST].copy(), decoded=decoded)


def index_groups(groups: Sequence[Sequence[str]], cache_dir: Path) -> list[Images]:
    """`index_files` for each group. They are read together, as one class has too few files to occupy the cores."""
    images = index_files([path for paths in groups for path in paths], cache_dir)
    bounds = np.cumsum([0, *map(len, groups)])
    return [images.take(np.arange(start, stop)) for start, stop in pairwise(bounds)]


def index_place(cache_dir: Path) -> Path:
    return cache_dir / "index"


class _FolderIndex:
    """The records [n, _COLUMNS] of some files of one folder. The `stale` ones have yet to be filled in."""

    def __init__(self, folder: str, paths: list[str], cache_dir: Path) -> None:
        self.cache = index_place(cache_dir) / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.3.safetensors"
        stored_paths, stored = _read_cache(self.cache)
        place_of = {path: place for place, path in enumerate(stored_paths)}
        blank = np.zeros((1, _COLUMNS), np.int64)
        self.before = np.concatenate([stored, blank])[[place_of.get(path, -1) for path in paths]]
        self.others = {path: stored[place_of[path]] for path in place_of.keys() - set(paths)}

        self.paths, self.records = paths, self.before.copy()
        self.records[:, _STAMP] = [_stamp(path) for path in paths]
        has_changed = (self.records[:, _STAMP] != self.before[:, _STAMP]).any(1)
        self.stale = np.flatnonzero(has_changed | (self.records[:, _KIND] == Kind.DAMAGED)).tolist()

    def save(self) -> None:
        if np.array_equal(self.records, self.before):
            return
        others = {path: record for path, record in self.others.items() if os.path.lexists(path)}
        paths, records = [*self.paths, *others], np.vstack([self.records, *others.values()])
        with suppress(OSError), replacing(self.cache, durable=False) as file:
            file.write(safetensors.numpy.save({"paths": pack_names(paths), "records": records}))


def _examined(paths: list[str]) -> Generator[Examined, None, None]:
    read = partial(examine, decodes=len(paths) <= _MOST_DECODED)
    results = map_files(read, paths, cores=joblib.cpu_count())
    for path, found in zip(with_progress(paths, "indexing", unit="img"), results, strict=True):
        # Only this process has the plugins and the settings that its caller has given Pillow.
        yield read(path) if found.kind == Kind.DAMAGED else found


def _stamp(path: str) -> tuple[int, int, int, int]:
    """Copying a file can restore its mtime, but never its ctime. On Windows, only the mtime moves."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (a hot path)
    except OSError:
        return 0, 0, 0, 0
    return stat.st_size, stat.st_mtime_ns % 2**63, stat.st_ctime_ns % 2**63, stat.st_ino % 2**63


def _read_cache(cache: Path) -> tuple[list[str], np.ndarray]:
    try:
        stored = safetensors.numpy.load(cache.read_bytes())
    except (OSError, safetensors.SafetensorError):
        return [], np.zeros((0, _COLUMNS), np.int64)
    return unpack_names(stored["paths"]), stored["records"]
