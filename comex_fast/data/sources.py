"""The benchmark data sets, read class by class and split into base and novel."""

import csv
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np

from comex_fast.bars import chore
from comex_fast.config import Data
from comex_fast.data.file_names import is_picture_name
from comex_fast.data.images import Images, Named
from comex_fast.data.index import class_folders, index_folder
from comex_fast.data.labels import check_one_label_each
from comex_fast.data.task import Task, Truth
from comex_fast.errors import InputError, some_of

_CIFAR_FOLDERS = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}


@dataclass(frozen=True)
class Source:
    classes: list[str]
    """Base classes first."""
    train: Callable[[str], Images]
    test: Callable[[str], Images]


def load_benchmark(data: Data, cache_dir: Path, left_out: Collection[Named] = ()) -> tuple[Task, Truth]:
    source = _open(data, cache_dir)
    num_base, wanted = _class_counts(data, len(source.classes))
    if wanted > len(source.classes):
        raise InputError(
            f"--num-base-classes {num_base} and --num-novel-classes {data.num_novel_classes} need "
            f"{wanted} classes, but {data.data_dir or data.dataset} has {len(source.classes)}"
        )
    train, test, damaged = [], [], list[str]()
    for name in chore(source.classes[:wanted], "indexing", unit="class"):
        train.append(source.train(name).leaving_out(left_out).readable(damaged, data.train_per_class))
        test.append(source.test(name).readable(damaged, data.test_per_class))
        if not len(train[-1]):
            raise InputError(f"class {name} has no readable training image in {data.data_dir}")
    if data.dataset == "folders":  # A published data set's duplicates are part of its benchmark.
        check_one_label_each(dict(zip(source.classes, train, strict=False)))

    images = Images.join(train + test)
    train_labels, test_labels = (np.repeat(np.arange(wanted), [len(part) for part in parts]) for parts in (train, test))
    base = np.flatnonzero(train_labels < num_base)
    # In order of file name, so that a novel image's position says nothing about its folder.
    novel = np.array(sorted(range(len(base), len(train_labels)), key=images.file_name))
    task = Task(images, base, train_labels[base], novel, source.classes[:num_base], damaged)
    test_rows = np.arange(len(train_labels), len(images))
    return task, Truth(train_labels[novel], test_rows, test_labels, source.classes[num_base:wanted])


def _class_counts(data: Data, available: int) -> tuple[int, int]:
    """The base classes, and the classes in all. With `auto`, every class after the base ones is novel."""
    assert data.num_base_classes
    novel = max(1, available - data.num_base_classes) if data.num_novel_classes == "auto" else data.num_novel_classes
    return data.num_base_classes, data.num_base_classes + novel


def _open(data: Data, cache_dir: Path) -> Source:
    if data.data_dir is None:
        if data.dataset == "digits":
            return _digits()
        raise InputError(
            "this preset needs --data-dir" + (", with --download to fill it" * (data.dataset in _CIFAR_FOLDERS))
        )
    root = Path(data.data_dir).expanduser()
    if (root / "train").is_dir():
        return _folders(root, data, cache_dir)
    for name in [data.dataset] if data.dataset in _CIFAR_FOLDERS else _CIFAR_FOLDERS:
        if (root / _CIFAR_FOLDERS[name]).is_dir() or (data.download and name == data.dataset):
            return _cifar(root, name, data.download)
    if not root.is_dir():
        raise InputError(f"--data-dir {root} is not a folder")
    raise InputError(f"--data-dir {root} holds neither train/<class>/ folders nor torchvision's CIFAR download")


def _folders(root: Path, data: Data, cache_dir: Path) -> Source:
    train = root / "train"
    test = next((folder for folder in (root / "val", root / "test") if class_folders(folder)), None)
    if test is None:
        for flat in (root / "val", root / "test"):
            if flat.is_dir() and any(is_picture_name(path.name) for path in flat.iterdir()):
                raise InputError(
                    f"{flat} holds images but no class folders. Move each into {flat}/<class>/; for ImageNet, "
                    "the development kit's validation ground truth or LOC_val_solution.csv gives each image's class"
                )
        raise InputError(f"{root} needs test/<class>/ or val/<class>/ folders beside train/")

    classes = _ordered_classes(train, data)
    for folder in (train, test):
        present = set(class_folders(folder))
        used = classes[: _class_counts(data, len(classes))[1]]
        if missing := [name for name in used if name not in present]:
            raise InputError(
                f"{folder} lacks {len(missing)} of the classes: {some_of(missing)}. "
                f"Put each one's images in {folder}/<class>/, unpacking any archives"
            )
    return Source(
        classes, lambda name: index_folder(train / name, cache_dir), lambda name: index_folder(test / name, cache_dir)
    )


def _ordered_classes(train: Path, data: Data) -> list[str]:
    if data.dataset == "imagenet":
        return imagenet_classes(data)
    names = class_folders(train)
    if data.dataset != "imagenet-mini":
        return names
    base, novel = ([name for name in names if name.startswith(prefix)] for prefix in ("base-", "novel-"))
    if unmarked := [name for name in names if name not in base + novel]:
        raise InputError(f"the class folder {train / unmarked[0]} needs a name that starts with base- or novel-")
    return _base_then_novel(base, novel, data, str(train))


def imagenet_classes(data: Data) -> list[str]:
    """WordNet ids of the published split: base classes, then the chosen novel set, each in sorted order."""
    table = list(csv.DictReader(files("comex_fast.data").joinpath("imagenet_splits.csv").read_text().splitlines()))
    base, novel = (
        sorted(row["wnid"] for row in table if row[key] == "1") for key in ("base", f"novel_{data.imagenet_split}")
    )
    return _base_then_novel(base, novel, data, "the ImageNet split")


def _base_then_novel(base: list[str], novel: list[str], data: Data, where: str) -> list[str]:
    """The classes of a data set whose split is given. Asking for fewer base classes turns none of them novel."""
    num_base, wanted = _class_counts(data, 0)
    if num_base > len(base) or wanted - num_base > len(novel):
        raise InputError(
            f"{where} has {len(base)} base classes and {len(novel)} novel ones; "
            "lower --num-base-classes or --num-novel-classes to fit"
        )
    return base[:num_base] + novel


def _cifar(root: Path, name: str, download: bool) -> Source:
    from torchvision.datasets import CIFAR10, CIFAR100

    try:
        train, test = (
            {"cifar10": CIFAR10, "cifar100": CIFAR100}[name](root, part, download=download) for part in (True, False)
        )
    except (RuntimeError, OSError) as error:
        raise InputError(f"cannot load {name} from {root}: {error}") from error
    return Source(
        train.classes,
        _by_class(f"{name}/train", train.data, np.array(train.classes)[train.targets]),
        _by_class(f"{name}/test", test.data, np.array(test.classes)[test.targets]),
    )


def _digits() -> Source:
    """scikit-learn's 8 px digits. Every fifth image is a test image."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.repeat((digits.images * (255 / 16)).round().astype(np.uint8)[..., None], 3, axis=-1)
    names, is_test = digits.target.astype(str), np.arange(len(pixels)) % 5 == 4
    return Source(
        list("0123456789"),
        _by_class("digits/train", pixels[~is_test], names[~is_test]),
        _by_class("digits/test", pixels[is_test], names[is_test]),
    )


def _by_class(prefix: str, pixels: np.ndarray, class_names: np.ndarray) -> Callable[[str], Images]:
    images = Images.in_memory([f"{prefix}/{row:05d}" for row in range(len(pixels))], pixels)
    return lambda name: images.take(np.flatnonzero(class_names == name))
