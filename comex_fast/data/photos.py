"""A user's own photos as a discovery problem: labelled classes, and a pile that may hold anything."""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np

from comex_fast.config import Data
from comex_fast.csv_input import same_name
from comex_fast.data.datasets import Datasets, class_name, read_dataset, read_labelled_dataset
from comex_fast.data.images import Images, Named
from comex_fast.data.index import index_folder
from comex_fast.data.labels import check_one_label_each, read_labelled
from comex_fast.data.pictures import why_unreadable
from comex_fast.data.task import UNKNOWN, Task, Truth
from comex_fast.errors import InputError


def load_photos(
    data: Data, cache_dir: Path, datasets: Datasets = Datasets(), left_out: Collection[Named] = ()
) -> tuple[Task, Truth]:
    classes, damaged = _classes(data, datasets, cache_dir), list[str]()
    names = list(classes)
    parts = [classes[name].leaving_out(left_out).readable(damaged, data.train_per_class) for name in names]
    for name, part in zip(names, parts, strict=True):
        if not len(part):
            cause = "".join(f". {path}: {why_unreadable(path)}" for path in classes[name].paths[:1])
            raise InputError(f"class {name} has no readable image in {data.labelled}{cause}")
    labelled = Images.join(parts)
    labels = np.repeat(np.arange(len(names)), [len(part) for part in parts])
    held = np.concatenate([_held_out(len(part), data.held_out) for part in parts])

    found = _unlabelled(data, datasets, cache_dir).leaving_out(left_out)
    pile = _pile(found, classes, data, damaged)
    images = Images.join([labelled, pile])
    # In order of file name, so that an image's position says nothing about its folder.
    novel = np.array(sorted(range(len(labelled), len(images)), key=images.file_name))
    task = Task(images, np.flatnonzero(~held), labels[~held], novel, names, damaged)

    name_of = _true_names(data, datasets, found, cache_dir)
    true_names = [name_of.get(os.path.realpath(images.paths[row])) if name_of else None for row in novel]
    if data.truth and not any(true_names):
        raise InputError(f"--truth {data.truth} labels none of the files in --unlabelled")
    novel_labels, novel_names = _numbered(true_names, names)
    return task, Truth(novel_labels, np.flatnonzero(held), labels[held], novel_names)


def _classes(data: Data, datasets: Datasets, cache_dir: Path) -> dict[str, Images]:
    assert data.labelled
    if datasets.labelled is None:
        classes = read_labelled(data.labelled, "--labelled", cache_dir)
    else:
        classes = read_labelled_dataset(datasets.labelled, cache_dir)
        check_one_label_each(classes)
    if (data.num_base_classes or 0) > len(classes):
        raise InputError(f"--num-base-classes is {data.num_base_classes}, but {data.labelled} has {len(classes)}")
    return dict(list(classes.items())[: data.num_base_classes])


def _held_out(count: int, share: float) -> np.ndarray:
    """Which of a class's images are held out. No seed changes that, so all runs are scored alike."""
    return np.random.default_rng(count).permutation(count) < min(round(share * count), count - 1)


def _unlabelled(data: Data, datasets: Datasets, cache_dir: Path) -> Images:
    if datasets.unlabelled is not None:
        return read_dataset(datasets.unlabelled, "unlabelled", cache_dir)[0]
    assert data.unlabelled
    folder = Path(data.unlabelled).expanduser()
    if not folder.is_dir():
        raise InputError(f"--unlabelled {data.unlabelled} is not a folder")
    return index_folder(folder, cache_dir)


def _pile(found: Images, classes: dict[str, Images], data: Data, damaged: list[str]) -> Images:
    """The readable pictures that have no label: a CSV file often labels part of the pile."""
    labelled = {os.path.realpath(path) for images in classes.values() for path in images.paths}
    others = found.take(np.flatnonzero([os.path.realpath(path) not in labelled for path in found.paths]))
    pile = others.readable(damaged)
    if len(pile) < 2:
        raise InputError(
            f"--unlabelled {data.unlabelled} needs at least 2 readable images without a label. It has {len(pile)}, "
            f"beside {len(found) - len(others)} labelled and {len(others) - len(pile)} unreadable ones"
            + (f". {damaged[-1]}: {why_unreadable(damaged[-1])}" if len(others) > len(pile) else "")
        )
    if data.num_novel_classes != "auto" and data.num_novel_classes > len(pile):
        raise InputError(f"--num-novel-classes {data.num_novel_classes} is more than the {len(pile)} unlabelled images")
    return pile


def _true_names(data: Data, datasets: Datasets, unlabelled: Images, cache_dir: Path) -> dict[str, str]:
    """The true class of each picture that has one, by its real path."""
    if datasets.truth is not None:
        if len(datasets.truth) != len(unlabelled):
            raise InputError(f"truth has {len(datasets.truth)} labels for {len(unlabelled)} unlabelled items")
        pairs = zip(unlabelled.paths, datasets.truth, strict=True)
        return {os.path.realpath(path): class_name(label, datasets.labelled) for path, label in pairs}
    classes = read_labelled(data.truth, "--truth", cache_dir) if data.truth else {}
    return {os.path.realpath(path): name for name, images in classes.items() for path in images.paths}


def _numbered(names: list[str | None], base_names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each name's class number, and the classes that are not base. Case, spacing and accents' spelling may differ."""
    numbers = {name: number for number, name in enumerate(base_names)}
    by_spelling = {same_name(name): number for name, number in numbers.items()}
    novel_names: list[str] = []
    for name in sorted({name for name in names if name} - numbers.keys()):
        if same_name(name) not in by_spelling:
            by_spelling[same_name(name)] = len(base_names) + len(novel_names)
            novel_names.append(name)
        numbers[name] = by_spelling[same_name(name)]
    return np.array([numbers[name] if name else UNKNOWN for name in names]), novel_names
