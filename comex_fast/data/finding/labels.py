"""A user's labelled pictures, from class folders or from a CSV file of paths and labels."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from comex_fast.data.decoding.probing import Kind
from comex_fast.data.finding.index import class_folders, index_groups, list_files
from comex_fast.data.images import Images
from comex_fast.errors import InputError, some_of
from comex_fast.io.csv_input import LABEL_COLUMN, PATH_COLUMN, one_spelling, read_table, same_name

logger = logging.getLogger(__name__)


def read_labelled(source: str, option: str, cache_dir: Path) -> dict[str, Images]:
    """Each class's pictures, damaged ones included. Classes and pictures are in sorted order."""
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        files = _from_folders(path, option)
    elif path.exists():
        files = {name: sorted(paths) for name, paths in sorted(_from_table(path).items())}
    else:
        raise InputError(f"{option} {source} is neither a folder nor a CSV file: it does not exist")
    classes = dict(zip(files, index_groups(list(files.values()), cache_dir), strict=True))
    check_one_label_each(classes)
    return classes


def check_one_label_each(classes: dict[str, Images]) -> None:
    """Refuse a file that links lead to from two classes. Copies are only named, as real data sets have some."""
    first_seen: dict[int, tuple[str, str]] = {}
    copies = []
    for name, images in classes.items():
        for row in np.flatnonzero(images.kinds != Kind.DAMAGED).tolist():
            path = images.paths[row]
            earlier_name, earlier_path = first_seen.setdefault(int(images.digests[row]), (name, path))
            if earlier_name == name or not images.is_file(row):
                continue
            if os.path.lexists(earlier_path) and Path(path).samefile(earlier_path):
                raise InputError(f"one file has two labels: {earlier_path} is {earlier_name!r}, and {path} is {name!r}")
            copies.append(f"{earlier_path} and {path}")
    if copies:
        logger.warning("Equal pictures have different labels: %s", some_of(copies))


def _from_folders(root: Path, option: str) -> dict[str, list[str]]:
    names = class_folders(root)
    if not names:
        raise InputError(f"{option} {root} has no class folders; put each class's images in {root / '<class>'}")
    spellings = defaultdict(list)  # macOS spells accents apart from their letters, and other systems do not.
    for name in names:
        spellings[normalize("NFC", name)].append(name)
    return {
        folders[0] if len(folders) == 1 else name: [path for folder in folders for path in list_files(root / folder)]
        for name, folders in spellings.items()
    }


def named_classes(wanted: Sequence[str], names: list[str], place: str) -> list[str]:
    """Those of `names` that --base-classes means, in their own order."""
    by_spelling = {same_name(name): name for name in names}
    meant = [name if name in names else by_spelling.get(same_name(name)) for name in wanted]
    if unknown := [name for name, own in zip(wanted, meant, strict=True) if own is None]:
        raise InputError(f"--base-classes: {place} has no class {some_of(unknown)}. It has {some_of(names)}")
    if len(set(meant)) < len(meant):
        raise InputError("--base-classes names a class twice")
    return [name for name in names if name in meant]


def listed_files(table: Path) -> list[str]:
    """The absolute path of each file that a CSV file lists, once."""
    files = (_file(table, cell, f"{table}, line {line}") for line, (cell,) in read_table(table, PATH_COLUMN))
    return list({path.resolve(): str(path.parent.resolve() / path.name) for path in files}.values())


def _file(table: Path, cell: str, where: str) -> Path:
    # macOS spells a file's accents apart from their letters, and a spreadsheet may not.
    written = cell.replace("\\", "/")
    paths = [table.parent / name for name in (written, normalize("NFC", written), normalize("NFD", written))]
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        raise InputError(f"{where}: there is no file {paths[0]}. Relative paths start at the CSV file's folder")
    return path


def _from_table(table: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = defaultdict(list)
    first_seen: dict[Path, tuple[int, str]] = {}
    spellings: dict[str, str] = {}
    for line, (cell, label) in read_table(table, PATH_COLUMN, LABEL_COLUMN):
        where = f"{table}, line {line}"
        if not (cell and label):
            raise InputError(f"{where} has no {'label' if cell else 'path'}; fill it in or delete the row")
        label, path = one_spelling(label, spellings, where), _file(table, cell, where)
        earlier_line, earlier_label = first_seen.setdefault(path.resolve(), (line, label))
        if earlier_label != label:
            raise InputError(f"{where} labels {cell} {label!r}, and line {earlier_line} labels it {earlier_label!r}")
        if earlier_line == line:
            classes[label].append(str(path.parent.resolve() / path.name))
    if not classes:
        raise InputError(f"{table} has no rows below its header")
    return classes
