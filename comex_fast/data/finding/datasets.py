"""Pictures that a Python caller hands over: a Dataset or a list of paths, PIL images, tensors or arrays."""

import os
import threading
import unicodedata
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.transforms.v2.functional import to_pil_image

from comex_fast.data.decoding.pictures import upright_rgb
from comex_fast.data.decoding.probing import Kind
from comex_fast.data.finding.index import index_files
from comex_fast.data.images import Images, pixel_digest
from comex_fast.errors import InputError
from comex_fast.io.progress_bars import with_progress

Picture = Image.Image | Tensor | np.ndarray | str | os.PathLike[str]
_PICTURE_KEYS, _LABEL_KEYS = ("image", "img", "picture", "path"), ("label", "labels", "fine_label")


class Datasets(NamedTuple):
    """Each one that is given stands in for the setting of its name."""

    labelled: Any = None
    unlabelled: Any = None
    truth: Sequence[Any] | None = None
    """A label for each unlabelled item."""


def as_image(picture: Any) -> Image.Image:
    """From a PIL image, a tensor [3, H, W] or an array [H, W, 3]. Those are uint8, or floats from 0 to 1."""
    if isinstance(picture, Image.Image):
        return picture
    if isinstance(picture, np.ndarray) and picture.ndim in (2, 3):
        picture = torch.from_numpy(np.atleast_3d(picture).copy()).permute(2, 0, 1)
    if not isinstance(picture, Tensor):
        raise InputError(f"a picture must be a PIL image, a tensor, an array or a path, not {type(picture).__name__}")
    if picture.ndim != 3 or len(picture) not in (1, 3, 4) or not picture.numel():
        raise InputError(f"a picture's tensor must be [3, H, W], or its array [H, W, 3], not {list(picture.shape)}")
    if picture.is_floating_point() and picture.min() >= -0.01 and picture.max() <= 1.01:
        picture = (picture.float() * 255).round().clamp(0, 255).byte()
    if picture.dtype != torch.uint8:
        raise InputError("a picture's tensor must be uint8, or floats from 0 to 1; comex-fast normalises it itself")
    return to_pil_image(picture)


def as_many(pictures: Any) -> Any:
    """One picture as a list of it, and anything else as it is."""
    is_one_array = isinstance(pictures, Tensor | np.ndarray) and pictures.ndim < 4
    return [pictures] if is_one_array or isinstance(pictures, Image.Image | str | os.PathLike) else pictures


def read_dataset(dataset: Any, title: str, cache_dir: Path) -> tuple[Images, list[Any]]:
    """Its pictures, and each one's label or None. An item is a picture, or a tuple that starts with both, or a dict."""
    if isinstance(dataset, Mapping):
        raise InputError(f"{title} is a dict; pass a list of pictures, or of (picture, label) as list(zip(...)) gives")
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"{title} must be a list, or a Dataset with a length, not {type(dataset).__name__}")
    if _is_only_files(dataset):
        dataset = dataset.samples
    count, lock = len(dataset), threading.Lock()

    def fetch(row: int) -> Image.Image:
        with lock:  # The loaders call this from several threads, which a Dataset need not allow for.
            image = as_image(_split(dataset[row])[0])
            image.load()
        return image

    paths, labels, file_rows = [], [], []
    sizes, digests = np.zeros((count, 2), np.int32), np.zeros(count, np.int64)
    for row in with_progress(range(count), "indexing", unit="img"):
        picture, label = _split(dataset[row])
        labels.append(label)
        if isinstance(picture, str | os.PathLike):
            paths.append(str(Path(picture).expanduser().absolute()))
            file_rows.append(row)
            continue
        try:
            image = upright_rgb(as_image(picture))
        except (InputError, OSError) as error:
            raise InputError(f"{title}[{row}]: {error}") from error
        paths.append(f"{title}/{row:0{len(str(count - 1))}d}")
        sizes[row], digests[row] = image.size, pixel_digest(np.asarray(image))

    files, kinds = index_files([paths[row] for row in file_rows], cache_dir), np.full(count, Kind.UNUSUAL)
    sizes[file_rows], kinds[file_rows], digests[file_rows] = files.sizes, files.kinds, files.digests
    is_file = np.isin(np.arange(count), file_rows)
    fetches = [None if is_file[row] else partial(fetch, row) for row in range(count)]
    return Images(paths, sizes, kinds, digests, fetches=list(fetches), decoded=files.decoded), labels


def read_labelled_dataset(dataset: Any, cache_dir: Path) -> tuple[dict[str, Images], list[str]]:
    """Each class's pictures, with the classes in the order of their labels, and all paths in the Dataset's order."""
    images, labels = read_dataset(dataset, "labelled", cache_dir)
    rows_of: dict[int | str, list[int]] = defaultdict(list)
    names, names_in = own_class_names(dataset), dict[int, dict[int, str]]()
    numbers = {name: number for number, name in names.items()}
    for row, label in enumerate(labels):
        label, part = _checked_label(label, f"labelled[{row}]"), _part_of(dataset, row)
        if id(part) not in names_in:
            names_in[id(part)] = own_class_names(part)
        if isinstance(label, int) and (name := names_in[id(part)].get(label)) and name != names.get(label):
            label = numbers[name]
        rows_of[label].append(row)
    if not rows_of:
        raise InputError("labelled is empty")
    ordered = sorted(rows_of, key=lambda label: (isinstance(label, str), label))
    classes = {class_name(label, names): images.take(np.array(rows_of[label])) for label in ordered}
    if len(classes) < len(ordered):
        raise InputError("two of labelled's classes have one name")
    return classes, images.paths


def own_class_names(dataset: Any) -> dict[int, str]:
    """By number, as torchvision's and Hugging Face's Datasets have them, also behind a `Subset`.

    Each part of a `ConcatDataset` numbers its own classes. Where they disagree, all names are numbered in sorted order.
    """
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if isinstance(dataset, ConcatDataset):
        pairs = {pair for part in dataset.datasets for pair in own_class_names(part).items()}
        every_name = sorted({name for _, name in pairs})
        return dict(pairs if len(pairs) == len(dict(pairs)) == len(every_name) else enumerate(every_name))
    if numbers := getattr(dataset, "class_to_idx", None):
        return {number: str(name) for name, number in numbers.items()}
    features = getattr(dataset, "features", None)
    columns = [features[key] for key in _LABEL_KEYS if key in features] if isinstance(features, Mapping) else []
    names = getattr(columns[0], "names", ()) if columns else getattr(dataset, "classes", ())
    return dict(enumerate(map(str, names)))


def _part_of(dataset: Any, row: int) -> Any:
    """The Dataset that gives this row, inside any that only choose or join rows."""
    if isinstance(dataset, Subset):
        return _part_of(dataset.dataset, int(dataset.indices[row]))
    if isinstance(dataset, ConcatDataset):
        place = bisect_right(dataset.cumulative_sizes, row)
        return _part_of(dataset.datasets[place], row - [0, *dataset.cumulative_sizes][place])
    return dataset


def class_name(label: Any, names: dict[int, str]) -> str:
    label = _checked_label(label, "truth")
    return names.get(label, str(label)) if isinstance(label, int) else unicodedata.normalize("NFC", label)


def _checked_label(label: Any, where: str) -> int | str:
    if isinstance(label, Tensor | np.ndarray) and label.ndim == 0:
        label = label.item()
    if isinstance(label, Integral) and int(label) >= 0:
        return int(label)
    if isinstance(label, str) and label:
        return str(label)
    raise InputError(f"{where} needs a label that is a name or a whole number from 0, not {label!r}")


def _split(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        if not (keys := [key for key in _PICTURE_KEYS if key in item]):
            raise InputError(f"a row that is a dict needs its picture under one of {', '.join(_PICTURE_KEYS)}")
        return item[keys[0]], next((item[key] for key in _LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _is_only_files(dataset: Any) -> bool:
    """Then its files are indexed, and the fast decoders can take them."""
    if type(dataset) is not ImageFolder:
        return False
    return dataset.loader is default_loader and dataset.transform is None and dataset.target_transform is None
