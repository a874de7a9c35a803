"""What `pack` refuses: a pack that could not train, would not fit, or would lose an earlier one's pictures."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from comex_fast.data.file_names import is_picture_name
from comex_fast.data.finding.layouts import Layout, has_layout, nearby_layouts
from comex_fast.data.pack import TEST, TRAIN, Pack, is_pack
from comex_fast.data.packing import packed
from comex_fast.errors import InputError, some_of
from comex_fast.settings.bounds import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")
_SAMPLE = 40
Listed = list[tuple[str, str, list[str]]]
"""The part, the class and the paths of each group of files."""


def check_request(source: Path, target: Path, size: int | None, workers: int | None) -> None:
    if not has_layout(source):
        raise InputError(f"{source} is not a folder with train/<class>/ in it{nearby_layouts(source)}")
    if any(target.is_relative_to((source / part).resolve()) for part in ("train", "val", "test", "images")):
        raise InputError(f"{target} would lie among the pictures; choose another place")
    if target.exists() and not (target.is_file() and (is_pack(target) or not target.stat().st_size)):
        raise InputError(f"{target} is there already and is no pack, so it is left as it is; choose another name")
    if size is not None and not MIN_IMAGE_SIZE <= size <= MAX_IMAGE_SIZE:
        raise InputError(f"--size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE:,}, not {size}")
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, not {workers}")


def check_trainable(source: Path, layout: Layout, listed: Listed) -> None:
    """A run needs two classes that each have training and test pictures."""
    filled = {(part, name) for part, name, paths in listed if any(is_picture_name(Path(own).name) for own in paths)}
    files = layout.loose + [path for part, name, paths in listed if (part, name) not in filled for path in paths]
    archives = [path for path in files if path.lower().endswith(_ARCHIVES)]
    whole = [path for path in archives if (TRAIN, Path(path).name.partition(".")[0]) not in filled]
    if len(whole) > 1:  # A single one may be the download itself.
        raise InputError(f"{source} has classes as archives; unpack each into its own folder: {some_of(whole)}")
    if not any(paths for _, _, paths in listed):
        raise InputError(f"{source} holds no images")
    has_files = {(part, name) for part, name, paths in listed if paths}
    if sum({(TRAIN, name), (TEST, name)} <= has_files for name in layout.train) < min(2, len(layout.train) or 2):
        raise InputError(
            f"a run needs each class's images in both {source / 'train'}/<class>/ and {layout.test_folder}/<class>/. "
            f"The first has {some_of(list(layout.train)) or 'no class'}, and the second {some_of(list(layout.test))}"
        )


def check_room(paths: list[str], size: int | None, as_pixels: bool, unfinished: Path) -> None:
    """By a sample of the pictures, as they will be packed."""
    sample = paths[:: 1 + len(paths) // _SAMPLE]
    lengths = [len(packed(path, size, as_pixels).content) if size else _length(path) for path in sample]
    needed, free = sum(lengths) / len(sample) * len(paths), shutil.disk_usage(unfinished.parent).free
    if needed > free + _length(unfinished):
        raise InputError(
            f"the pack needs about {needed / 1e9:,.1f} GB, and {unfinished.parent} has {free / 1e9:,.1f} GB. "
            "Choose another place, or a smaller --size"
        )


def check_replaces_nothing(target: Path, names: Iterable[str]) -> None:
    """An earlier pack may hold the last copy of a picture, so it gives way only to one that has all of its names."""
    earlier = set[str]()
    with suppress(InputError, FileNotFoundError):  # A damaged pack is there to be replaced.
        earlier = Pack(target).readable_names
    if lost := sorted(earlier.difference(names)):
        raise InputError(
            f"{target} holds {len(lost):,} pictures that the new pack would lack: {some_of(lost)}. "
            "Put them back, or delete that pack, or choose another name"
        )


def _length(path: str | Path) -> int:
    with suppress(OSError):
        return os.path.getsize(path)  # noqa: PTH202
    return 0
