"""A user's own photos as a discovery problem: labelled classes, and a pile that may hold anything."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from comex_fast.data.decoding.pictures import why_unreadable
from comex_fast.data.finding.datasets import Datasets, class_name, own_class_names, read_dataset, read_labelled_dataset
from comex_fast.data.finding.index import NO_CLASS_FOLDER, index_files, index_folder, loose_files
from comex_fast.data.finding.labels import check_one_label_each, listed_files, named_classes, read_labelled
from comex_fast.data.images import Images, Named
from comex_fast.data.task import UNKNOWN, Task, Truth
from comex_fast.errors import InputError
from comex_fast.io.csv_input import same_name
from comex_fast.settings.groups import Data


def load_photos(
    data: Data,
    cache_dir: Path,
    datasets: Datasets = Datasets(),
    left_out: Collection[Named] = (),
    begun_with: np.ndarray | None = None,
) -> tuple[Task, Truth]:
    """The labelled classes that are not base join the pile, unless a run has `begun_with` digests that lack them."""
    (every_class, labelled_order), damaged = _classes(data, datasets, cache_dir), list[str]()
    names = _base_names(data, list(every_class))
    classes = {name: every_class[name] for name in names}
    others = {name: images for name, images in every_class.items() if name not in classes}
    unused = [
        name for name, own in others.items() if begun_with is not None and not np.isin(own.digests, begun_with).any()
    ]
    reasons = {path: "the run began without its class" for name in unused for path in others.pop(name).paths}

    given = _unlabelled(data, datasets, cache_dir)
    found = Images.join([given, _without_files(Images.join(list(others.values())), given.paths)]) if others else given
    found = found.leaving_out(left_out)
    parts = [classes[name].leaving_out(left_out).readable(damaged, data.train_per_class) for name in names]
    for name, part in zip(names, parts, strict=True):
        if not len(part):
            cause = "".join(f". {path}: {why_unreadable(path)}" for path in classes[name].paths[:1])
            raise InputError(f"class {name} has no readable image in {data.labelled}{cause}")
    labelled = Images.join(parts)
    labels = np.repeat(np.arange(len(names)), [len(part) for part in parts])
    held = np.concatenate([_held_out(part, data) for part in parts])

    images = Images.join([labelled, _pile(found, classes, labelled, data, damaged)])
    # In order of file name, so that an image's position says nothing about its folder.
    free = np.array(sorted(range(len(labelled), len(images)), key=images.file_name))
    is_copy = np.isin(images.digests[free], labelled.digests) & data.join_copies
    novel, reasons = free[~is_copy], {path: reasons[path] for path in reasons.keys() - set(found.paths)}
    reasons |= _loose_files(data, found)
    task = Task(images, np.flatnonzero(~held), labels[~held], novel, names, damaged, reasons, free[is_copy]).numbered()
    for rows, order in (task.base, labelled_order), (novel, found.paths if datasets.unlabelled is not None else []):
        if place_of := {path: place for place, path in enumerate(order)}:
            task.indices[rows] = [place_of[images.paths[row]] for row in rows]

    name_of = _names_by_file(others) | _true_names(data, datasets, given, cache_dir)
    true_names = [name_of.get(os.path.realpath(images.paths[row])) if name_of else None for row in novel]
    if data.truth and not any(true_names):
        raise InputError(f"--truth {data.truth} labels none of the files in --unlabelled")
    novel_labels, novel_names = numbered_classes(true_names, names)
    return task, Truth(novel_labels, np.flatnonzero(held), labels[held], novel_names)


def _classes(data: Data, datasets: Datasets, cache_dir: Path) -> tuple[dict[str, Images], list[str]]:
    """The labelled classes, and a Dataset's paths in its own order."""
    assert data.labelled
    if datasets.labelled is None:
        return read_labelled(data.labelled, "--labelled", cache_dir), []
    classes, order = read_labelled_dataset(datasets.labelled, cache_dir)
    check_one_label_each(classes)
    return classes, order


def _base_names(data: Data, names: list[str]) -> list[str]:
    if data.base_classes:
        return named_classes(data.base_classes, names, str(data.labelled))
    if (data.num_base_classes or 0) > len(names):
        raise InputError(f"--num-base-classes is {data.num_base_classes}, but {data.labelled} has {len(names)}")
    return names[: data.num_base_classes]


def _without_files(images: Images, paths: Iterable[str]) -> Images:
    files = set(map(os.path.realpath, paths))
    return images.take(np.flatnonzero([os.path.realpath(path) not in files for path in images.paths]))


def _held_out(images: Images, data: Data) -> np.ndarray:
    """Which of a class's images are held out, each with its copies. No seed changes that, so runs are scored alike."""
    contents = np.arange(len(images))
    if data.join_copies:
        _, firsts, equal = np.unique(images.digests, return_index=True, return_inverse=True)
        contents = firsts.argsort().argsort()[equal]
    count = int(contents.max()) + 1
    return (np.random.default_rng(count).permutation(count) < min(round(data.held_out * count), count - 1))[contents]


def _loose_files(data: Data, pile: Images) -> dict[str, str]:
    """Those beside the class folders, unless the pile has them."""
    folder = Path(data.labelled or "").expanduser()
    loose = set(loose_files(folder) if folder.is_dir() else ()) - set(pile.paths)
    return dict.fromkeys(loose, NO_CLASS_FOLDER)


def _unlabelled(data: Data, datasets: Datasets, cache_dir: Path) -> Images:
    if datasets.unlabelled is not None:
        return read_dataset(datasets.unlabelled, "unlabelled", cache_dir)[0]
    assert data.unlabelled
    place = Path(data.unlabelled).expanduser().absolute()
    if place.is_file():
        return index_files(listed_files(place), cache_dir)
    if not place.is_dir():
        raise InputError(f"--unlabelled {data.unlabelled} is not a folder or a CSV file")
    return index_folder(place, cache_dir)


def _pile(found: Images, classes: dict[str, Images], used: Images, data: Data, damaged: list[str]) -> Images:
    """The readable files that are not labelled themselves: a CSV file often labels part of the pile."""
    others = _without_files(found, (path for images in classes.values() for path in images.paths))
    pile = others.readable(damaged)
    count = int((~(np.isin(pile.digests, used.digests) & data.join_copies)).sum())
    if count < 2:
        unreadable = len(others) - len(pile)
        raise InputError(
            f"--unlabelled {data.unlabelled} needs at least 2 readable images without a label. It has {count}, "
            f"beside {len(found) - unreadable - count} labelled and {unreadable} unreadable ones"
            + (f". {damaged[-1]}: {why_unreadable(damaged[-1])}" if unreadable else "")
        )
    if data.num_novel_classes != "auto" and data.num_novel_classes > count:
        raise InputError(f"--num-novel-classes {data.num_novel_classes} is more than the {count} unlabelled images")
    return pile


def _true_names(data: Data, datasets: Datasets, unlabelled: Images, cache_dir: Path) -> dict[str, str]:
    """The true class of each picture that has one, by its real path."""
    if datasets.truth is not None:
        if len(datasets.truth) != len(unlabelled):
            raise InputError(f"truth has {len(datasets.truth)} labels for {len(unlabelled)} unlabelled items")
        pairs = zip(unlabelled.paths, datasets.truth, strict=True)
        names = own_class_names(datasets.labelled)
        return {os.path.realpath(path): class_name(label, names) for path, label in pairs}
    return _names_by_file(read_labelled(data.truth, "--truth", cache_dir) if data.truth else {})


def _names_by_file(classes: dict[str, Images]) -> dict[str, str]:
    return {os.path.realpath(path): name for name, images in classes.items() for path in images.paths}


def numbered_classes(names: list[str | None], base_names: list[str]) -> tuple[np.ndarray, list[str]]:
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
