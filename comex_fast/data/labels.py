"""A user's labelled pictures, from class folders or from a CSV file of paths and labels."""

import logging
import os
from collections import defaultdict
from pathlib import Path
from unicodedata import normalize

import numpy as np

from comex_fast.bars import chore
from comex_fast.csv_input import one_spelling, read_table
from comex_fast.data.images import Images
from comex_fast.data.index import class_folders, index_folder
from comex_fast.data.pictures import is_picture_name, probe
from comex_fast.errors import InputError

logger = logging.getLogger(__name__)
_PATH = ("path", "file", "filename", "filepath", "image", "imagepath", "imagename", "photo")
_LABEL = ("label", "class", "classname", "category")


def read_labelled(source: str, option: str, cache_dir: Path) -> dict[str, Images]:
    """Each class's pictures, damaged ones included. Classes and pictures are in sorted order."""
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        return _from_folders(path, option, cache_dir)
    if not path.exists():
        raise InputError(f"{option} {source} is neither a folder nor a CSV file: it does not exist")
    return {name: _probed(sorted(paths)) for name, paths in sorted(_from_table(path).items())}


def _from_folders(root: Path, option: str, cache_dir: Path) -> dict[str, Images]:
    names = class_folders(root)
    if not names:
        raise InputError(f"{option} {root} has no class folders; put each class's images in {root / '<class>'}")
    if loose := sum(is_picture_name(entry.name) and entry.is_file() for entry in os.scandir(root)):
        logger.warning("%d images in %s are in no class folder, so they are left out", loose, root)
    return {name: index_folder(root / name, cache_dir) for name in chore(names, "indexing", unit="class")}


def _from_table(table: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = defaultdict(list)
    first_seen: dict[Path, tuple[int, str]] = {}
    spellings: dict[str, str] = {}
    for line, (cell, label) in read_table(table, _PATH, _LABEL):
        where = f"{table}, line {line}"
        if not (cell and label):
            raise InputError(f"{where} has no {'label' if cell else 'path'}; fill it in or delete the row")
        if "\n" in label:
            raise InputError(f"{where}: the label runs over several lines; is a closing quote missing?")
        label = one_spelling(label, spellings, where)
        # macOS spells a file's accents apart from their letters, and a spreadsheet may not.
        written = cell.replace("\\", "/")
        paths = [table.parent / name for name in (written, normalize("NFC", written), normalize("NFD", written))]
        if (path := next(filter(os.path.isfile, paths), None)) is None:
            raise InputError(f"{where}: there is no file {paths[0]}. Relative paths start at the CSV file's folder")
        earlier_line, earlier_label = first_seen.setdefault(path.resolve(), (line, label))
        if earlier_label != label:
            raise InputError(f"{where} labels {cell} {label!r}, and line {earlier_line} labels it {earlier_label!r}")
        if earlier_line == line:
            classes[label].append(str(path.parent.resolve() / path.name))
    if not classes:
        raise InputError(f"{table} has no rows below its header")
    return classes


def _probed(paths: list[str]) -> Images:
    facts = np.array([probe(path) for path in paths], np.int32)
    return Images(paths, facts[:, :2], facts[:, 2])
