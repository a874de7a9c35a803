"""Where a data set's folder keeps each class's training and test files."""

import csv
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from comex_fast.data.file_names import is_picture_name
from comex_fast.data.finding.index import class_folders, list_files, loose_files
from comex_fast.errors import InputError, some_of

Listings = dict[str, Callable[[], list[str]]]
"""For each class in sorted order, a function that gives its files' absolute paths."""
_CUB_SPLIT = "train_test_split.txt"
_DEEPEST_LAYOUT, _MOST_SEARCHED = 4, 50


class Layout(NamedTuple):
    train: Listings
    test: Listings
    test_folder: Path
    loose: list[str]
    """Files beside the class folders, which are of no class."""


def has_layout(root: Path) -> bool:
    return (root / "train").is_dir() or (root / _CUB_SPLIT).is_file()


def nearby_layouts(root: Path) -> str:
    """Words for the end of a refusal. A download often keeps the data set a few folders down."""
    folders = [root]
    for _ in range(_DEEPEST_LAYOUT):
        folders = [folder / name for folder in folders for name in class_folders(folder)][:_MOST_SEARCHED]
        if found := [str(folder) for folder in folders if has_layout(folder)]:
            return f". Did you mean {some_of(found)}?"
    if above := next(filter(has_layout, root.absolute().parents[:2]), None):
        return f". Did you mean {above}?"
    return ""


def read_layout(root: Path) -> Layout:
    """`root` holds train/<class>/ with val/<class>/ or test/<class>/, or is Tiny ImageNet or CUB-200-2011."""
    if not (root / "train").is_dir():
        return _cub(root.absolute())
    train, annotations = root / "train", root / "val" / "val_annotations.txt"
    if annotations.is_file() and "images" in class_folders(root / "val"):
        return Layout(_in_folders(train), _annotated(annotations), annotations.parent, loose_files(train))
    for test in root / "val", root / "test":
        if class_folders(test):
            return Layout(_in_folders(train), _in_folders(test), test, loose_files(train) + loose_files(test))
    for flat in root / "val", root / "test":
        if flat.is_dir() and any(is_picture_name(path.name) for path in flat.iterdir()):
            raise InputError(
                f"{flat} holds images but no class folders. Move each into {flat}/<class>/; for ImageNet, "
                "the development kit's validation ground truth or LOC_val_solution.csv gives each image's class"
            )
    raise InputError(f"{root} needs test/<class>/ or val/<class>/ folders beside train/")


def _in_folders(folder: Path) -> Listings:
    return {name: partial(list_files, folder / name) for name in class_folders(folder)}


def _annotated(annotations: Path) -> Listings:
    """Each line has a file's name, its class and its box, between tabs. Many scripts move the files out of images/."""
    files, folder = defaultdict(list), str(annotations.absolute().parent / "images")
    places = {path.rpartition(os.sep)[2]: path for path in list_files(annotations.parent)}
    with annotations.open(encoding="utf-8-sig", errors="replace", newline="") as table:
        for line, cells in enumerate(csv.reader(table, delimiter="\t"), 1):
            if len(cells) == 1:
                raise InputError(f"{annotations}, line {line} needs a file's name, a tab and its class")
            if cells:
                files[cells[1]].append(places.get(cells[0], folder + os.sep + cells[0]))
    return {name: partial(sorted, files[name]) for name in sorted(files)}


def _cub(root: Path) -> Layout:
    """images.txt has each number's <class>/<file> in images/, and the split has 1 for a training image."""
    is_training = _by_number(root / _CUB_SPLIT)
    files = {"1": defaultdict[str, list[str]](list), "0": defaultdict[str, list[str]](list)}
    for number, name in _by_number(root / "images.txt").items():
        if is_training.get(number) not in files:
            raise InputError(f"{root / _CUB_SPLIT} needs 1 or 0 for image {number}")
        files[is_training[number]][name.partition("/")[0]].append(str(root / "images" / name))
    train, test = ({name: partial(sorted, part[name]) for name in sorted(part)} for part in files.values())
    return Layout(dict(train), dict(test), root / _CUB_SPLIT, [])


def _by_number(table: Path) -> dict[str, str]:
    pairs = [line.split(maxsplit=1) for line in table.read_text(encoding="utf-8-sig", errors="replace").splitlines()]
    if any(len(pair) == 1 for pair in pairs):
        raise InputError(f"each line of {table} needs an image's number, a space and a value")
    return {pair[0]: pair[1].strip() for pair in pairs if pair}
