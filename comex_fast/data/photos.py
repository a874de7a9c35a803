"""A user's own photos as a discovery problem: labelled classes, and a pile that may hold anything."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from comex_fast.config import Data
from comex_fast.data.images import Images
from comex_fast.data.index import index_folder
from comex_fast.data.labels import read_labelled
from comex_fast.data.pictures import why_unreadable
from comex_fast.data.task import UNKNOWN, Task, Truth
from comex_fast.errors import InputError


def load_photos(data: Data, cache_dir: Path) -> tuple[Task, Truth]:
    assert data.labelled and data.unlabelled
    classes, damaged = read_labelled(data.labelled, "--labelled", cache_dir), list[str]()
    if (data.num_base_classes or 0) > len(classes):
        raise InputError(f"--num-base-classes is {data.num_base_classes}, but {data.labelled} has {len(classes)}")
    names = list(classes)[: data.num_base_classes]
    parts = [classes[name].readable(damaged, data.train_per_class) for name in names]
    for name, part in zip(names, parts, strict=True):
        if not len(part):
            cause = "".join(f". {path}: {why_unreadable(path)}" for path in classes[name].paths[:1])
            raise InputError(f"class {name} has no readable image in {data.labelled}{cause}")
    labelled = Images.join(parts)
    labels = np.repeat(np.arange(len(names)), [len(part) for part in parts])
    held = np.concatenate([_held_out(len(part), data.held_out) for part in parts])

    taken = {os.path.realpath(path) for name in names for path in classes[name].paths}
    pile = _pile(data.unlabelled, taken, cache_dir, damaged)
    if data.num_novel_classes != "auto" and data.num_novel_classes > len(pile):
        raise InputError(f"--num-novel-classes {data.num_novel_classes} is more than the {len(pile)} unlabelled images")
    images = Images.join([labelled, pile])
    # In order of file name, so that an image's position says nothing about its folder.
    novel = np.array(sorted(range(len(labelled), len(images)), key=images.file_name))
    task = Task(images, np.flatnonzero(~held), labels[~held], novel, names, damaged)
    novel_labels, novel_names = _true_labels(data.truth, [images.paths[row] for row in novel], names, cache_dir)
    return task, Truth(novel_labels, np.flatnonzero(held), labels[held], novel_names)


def _held_out(count: int, share: float) -> np.ndarray:
    """Which of a class's images are held out. No seed changes that, so all runs share their cached features."""
    return np.random.default_rng(count).permutation(count) < min(round(share * count), count - 1)


def _pile(source: str, labelled: set[str], cache_dir: Path, damaged: list[str]) -> Images:
    """The folder's pictures, without the labelled ones: a CSV file often labels part of the pile."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise InputError(f"--unlabelled {source} is not a folder")
    found = index_folder(folder, cache_dir)
    others = found.take(np.flatnonzero([os.path.realpath(path) not in labelled for path in found.paths]))
    pile = others.readable(damaged)
    if len(pile) < 2:
        raise InputError(
            f"--unlabelled {source} needs at least 2 readable images without a label. It has {len(pile)}, "
            f"beside {len(found) - len(others)} labelled and {len(others) - len(pile)} unreadable ones"
            + (f". {damaged[-1]}: {why_unreadable(damaged[-1])}" if len(others) > len(pile) else "")
        )
    return pile


def _true_labels(
    source: str | None, paths: list[str], base_names: list[str], cache_dir: Path
) -> tuple[np.ndarray, list[str]]:
    """Each pile image's class number, and the names of the classes that are not base."""
    if source is None:
        return np.full(len(paths), UNKNOWN), []
    classes = read_labelled(source, "--truth", cache_dir)
    name_of = {os.path.realpath(path): _composed(name) for name, images in classes.items() for path in images.paths}
    names = [name_of.get(os.path.realpath(path), "") for path in paths]
    if not any(names):
        raise InputError(f"--truth {source} labels none of the files in --unlabelled")
    known = list(map(_composed, base_names))
    novel_names = sorted(set(names) - {"", *known})
    numbers = {name: number for number, name in enumerate(known + novel_names)}
    return np.array([numbers.get(name, UNKNOWN) for name in names]), novel_names


def _composed(name: str) -> str:
    """macOS spells a folder's accents apart from their letters."""
    return unicodedata.normalize("NFC", name)
