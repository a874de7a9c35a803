"""The benchmark data sets, read class by class and split into base and novel."""

import csv
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from importlib.resources import files
from itertools import filterfalse
from pathlib import Path

import numpy as np

from comex_fast.data.finding.index import NO_CLASS_FOLDER, index_groups
from comex_fast.data.finding.labels import check_one_label_each, named_classes
from comex_fast.data.finding.layouts import has_layout, nearby_layouts, read_layout
from comex_fast.data.images import Images, Named
from comex_fast.data.pack import TEST, TRAIN, Pack
from comex_fast.data.task import Task, Truth
from comex_fast.errors import InputError, some_of
from comex_fast.settings.groups import Data

logger = logging.getLogger(__name__)
_CIFAR_FOLDERS = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}
Group = tuple[str, str]
"""A part, which is TRAIN or TEST, and a class."""


@dataclass(frozen=True)
class Source:
    classes: list[str]
    """Base classes first."""
    read: Callable[[list[Group]], list[Images]]
    reasons: dict[str, str] = field(default_factory=dict)
    """For the files that are left out, where the files themselves will not say."""


def load_benchmark(data: Data, cache_dir: Path, left_out: Collection[Named] = ()) -> tuple[Task, Truth]:
    source = _open(data, cache_dir)
    if data.base_classes:
        base_names = named_classes(data.base_classes, source.classes, data.data_dir or data.dataset)
        source = replace(source, classes=base_names + [name for name in source.classes if name not in base_names])
    num_base, wanted = _class_counts(data, len(source.classes))
    _check_counts(data, num_base, wanted, len(source.classes))
    train, test, damaged = [], [], list[str]()
    groups = [(part, name) for name in source.classes[:wanted] for part in (TRAIN, TEST)]
    found = dict(zip(groups, source.read(groups), strict=True))
    for name in source.classes[:wanted]:
        train.append(found[TRAIN, name].leaving_out(left_out).readable(damaged, data.train_per_class))
        test.append(found[TEST, name].readable(damaged, data.test_per_class))
        if not len(train[-1]):
            raise InputError(f"class {name} has no readable training image in {data.data_dir}")
    if data.dataset == "folders" and not train[0].pack:  # A published data set's duplicates are part of its benchmark.
        check_one_label_each(dict(zip(source.classes, train, strict=False)))

    images = Images.join(train + test)
    train_labels, test_labels = (np.repeat(np.arange(wanted), [len(part) for part in parts]) for parts in (train, test))
    is_labelled = np.concatenate([_labelled(len(part), data.labelled_share) for part in train]) & (
        train_labels < num_base
    )
    base = np.flatnonzero(is_labelled)
    # In order of file name, so that a novel image's position says nothing about its folder.
    novel = np.array(sorted(np.flatnonzero(~is_labelled).tolist(), key=images.file_name))
    reasons = {path: why for path, why in source.reasons.items() if why == NO_CLASS_FOLDER}
    reasons |= {path: source.reasons[path] for path in damaged if path in source.reasons}
    if images.pack:  # A packed picture that a run has found unreadable has no file to ask.
        reasons = dict.fromkeys(damaged, "it cannot be decoded") | reasons
    task = Task(images, base, train_labels[base], novel, source.classes[:num_base], damaged, reasons).numbered()
    test_rows = np.arange(len(train_labels), len(images))
    return task, Truth(train_labels[novel], test_rows, test_labels, source.classes[num_base:wanted])


def _labelled(count: int, share: float) -> np.ndarray:
    """Which of a base class's images keep their label. No seed changes that, so all runs have one split."""
    return np.random.default_rng(count).permutation(count) < max(1, round(share * count))


def _check_counts(data: Data, num_base: int, wanted: int, available: int) -> None:
    counts = f"--num-base-classes {num_base} and --num-novel-classes {data.num_novel_classes}"
    place = data.data_dir or data.dataset
    if wanted > available:
        raise InputError(f"{counts} need {wanted} classes, but {place} has {available}")
    if wanted < available and data.all_classes:
        raise InputError(
            f"{place} has {available} classes, and the preset's {counts} would use only {wanted} of them. "
            f"Choose another --preset, or give the counts: --num-novel-classes {available - num_base} uses all"
        )
    if wanted < available:
        logger.warning("Using the first %d of the %d classes in %s", wanted, available, place)


def _class_counts(data: Data, available: int) -> tuple[int, int]:
    """The base classes, and the classes in all. Unless the novel ones are counted, all the others are."""
    assert data.num_base_classes
    novel = data.num_novel_classes
    if novel == "auto" or (data.base_classes and data.all_classes):
        novel = max(1, available - data.num_base_classes)
    return data.num_base_classes, data.num_base_classes + novel


def _open(data: Data, cache_dir: Path) -> Source:
    if data.data_dir is None:
        if data.dataset == "digits":
            return _digits()
        raise InputError(
            "this preset needs --data-dir" + (", with --download to fill it" * (data.dataset in _CIFAR_FOLDERS))
        )
    root = Path(data.data_dir).expanduser()
    if root.is_file():
        return _pack(root, data)
    if has_layout(root):
        return _folders(root, data, cache_dir)
    for name in [data.dataset] if data.dataset in _CIFAR_FOLDERS else _CIFAR_FOLDERS:
        if (root / _CIFAR_FOLDERS[name]).is_dir() or (data.download and name == data.dataset):
            return _cifar(root, name, data.download)
    if not root.is_dir():
        raise InputError(f"--data-dir {root} is not a folder or a pack")
    wanted = "train/<class>/ folders nor torchvision's CIFAR download"
    raise InputError(f"--data-dir {root} holds neither {wanted}{nearby_layouts(root)}")


def _folders(root: Path, data: Data, cache_dir: Path) -> Source:
    train, test, test_folder, loose = read_layout(root)
    listings = {TRAIN: train, TEST: test}
    return Source(
        _classes_of({str(root / "train"): train, str(test_folder): test}, data),
        lambda groups: index_groups([listings[part][name]() for part, name in groups], cache_dir),
        dict.fromkeys(loose, NO_CLASS_FOLDER),
    )


def _pack(path: Path, data: Data) -> Source:
    pack, start = Pack(path), 0
    rows: dict[str, dict[str, tuple[int, int]]] = {}
    for part, name, count in pack.groups:
        rows.setdefault(part, {})[name], start = (start, start + count), start + count
    return Source(
        _classes_of({f"{path}: {part}": rows.get(part, {}) for part in (TRAIN, TEST)}, data),
        lambda groups: [Images.in_pack(pack, *rows[part][name]) for part, name in groups],
        pack.reasons,
    )


def _classes_of(parts: Mapping[str, Collection[str]], data: Data) -> list[str]:
    """In order, from the classes that the training and the test part hold, by those parts' places."""
    train, names = next(iter(parts.items()))
    classes = _ordered_classes(list(names), train, data)
    used = classes if data.base_classes else classes[: _class_counts(data, len(classes))[1]]
    for place, present in parts.items():
        if missing := [name for name in used if name not in present]:
            raise InputError(
                f"{place} lacks {len(missing)} of the classes: {some_of(missing)}. "
                f"Put each one's images in {place}/<class>/, unpacking any archives"
            )
    if unused := [name for present in parts.values() for name in present if name not in names]:
        logger.warning("These classes have no training images, so their test images are left out: %s", some_of(unused))
    return classes


def _ordered_classes(names: list[str], train: str, data: Data) -> list[str]:
    if data.base_classes:
        return names
    if data.dataset == "imagenet":
        return imagenet_classes(data)
    if data.dataset == "tiny-imagenet":
        is_base = set(_imagenet_set("base")).__contains__
        return _base_then_novel([*filter(is_base, names)], [*filterfalse(is_base, names)], data, train)
    if data.dataset != "imagenet-mini":
        return names
    base, novel = ([name for name in names if name.startswith(prefix)] for prefix in ("base-", "novel-"))
    if unmarked := [name for name in names if name not in base + novel]:
        raise InputError(f"the class folder {train}/{unmarked[0]} needs a name that starts with base- or novel-")
    return _base_then_novel(base, novel, data, train)


def imagenet_classes(data: Data) -> list[str]:
    """WordNet ids of the published split: base classes, then the chosen novel set, each in sorted order."""
    base, novel = _imagenet_set("base"), _imagenet_set(f"novel_{data.imagenet_split}")
    return _base_then_novel(base, novel, data, "the ImageNet split")


def _imagenet_set(column: str) -> list[str]:
    table = csv.DictReader(files("comex_fast.data").joinpath("imagenet_splits.csv").read_text().splitlines())
    return sorted(row["wnid"] for row in table if row[column] == "1")


def _base_then_novel(base: list[str], novel: list[str], data: Data, where: str) -> list[str]:
    """The classes of a data set whose split is given. Asking for fewer base classes turns none of them novel."""
    num_base, wanted = _class_counts(data, 0)
    if num_base > len(base) or wanted - num_base > len(novel):
        raise InputError(
            f"{where} has {len(base)} base classes and {len(novel)} novel ones; "
            "lower --num-base-classes or --num-novel-classes to fit"
        )
    if data.all_classes and data.num_novel_classes != "auto":
        _check_counts(data, num_base, wanted, len(base) + len(novel))
    return base[:num_base] + novel


def _cifar(root: Path, name: str, download: bool) -> Source:
    from torchvision.datasets import CIFAR10, CIFAR100

    try:
        train, test = (
            {"cifar10": CIFAR10, "cifar100": CIFAR100}[name](root, part, download=download) for part in (True, False)
        )
    except (RuntimeError, OSError) as error:
        raise InputError(f"cannot load {name} from {root}: {error}") from error
    names = np.array(train.classes)
    parts = {TRAIN: (train.data, names[train.targets]), TEST: (test.data, names[test.targets])}
    return _in_memory(name, train.classes, parts)


def _digits() -> Source:
    """scikit-learn's 8 px digits. Every fifth image is a test image."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.repeat((digits.images * (255 / 16)).round().astype(np.uint8)[..., None], 3, axis=-1)
    names, is_test = digits.target.astype(str), np.arange(len(pixels)) % 5 == 4
    parts = {TRAIN: (pixels[~is_test], names[~is_test]), TEST: (pixels[is_test], names[is_test])}
    return _in_memory("digits", list("0123456789"), parts)


def _in_memory(title: str, classes: list[str], parts: dict[str, tuple[np.ndarray, np.ndarray]]) -> Source:
    """From each part's pixels [n, H, W, 3] and class names [n]."""
    images, class_names = {}, {}
    for part, (pixels, names) in parts.items():
        images[part] = Images.in_memory([f"{title}/{part}/{row:05d}" for row in range(len(pixels))], pixels)
        class_names[part] = names
    return Source(
        classes, lambda groups: [images[part].take(np.flatnonzero(class_names[part] == name)) for part, name in groups]
    )
