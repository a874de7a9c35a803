"""`sort`: a folder for each label. It only ever creates files, so it can be stopped and run again."""

import filecmp
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from comex_fast.bars import chore
from comex_fast.csv_input import LABEL_COLUMN, PATH_COLUMN, read_table, same_name
from comex_fast.errors import InputError, some_of
from comex_fast.files import PARTIAL_SUFFIX
from comex_fast.inference.naming import DISCARD
from comex_fast.review.answers import path_key
from comex_fast.runs.folder import RunFolder

logger = logging.getLogger(__name__)
NO_CLASS_FOLDER = "(no class)"
_FORBIDDEN = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_LONGEST_BYTES = 200


def sort(path: str | Path, out: Path, link: bool = False) -> dict[str, int]:
    run = RunFolder(path)
    data = run.read_config().data
    run.check_finished()
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file; name a folder")
    for source in filter(None, (data.labelled, data.unlabelled, data.data_dir)):
        if out.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(f"--out {out} is inside {source}, where the copies would count as new photos")
    if run.corrections.exists() and max(_changed(run.corrections), _changed(run.names)) > _changed(run.assignments):
        logger.warning("There are answers newer than %s; `comex-fast refine` applies them", run.assignments.name)

    photos = _labelled_photos(run)
    missing = [str(photo) for photo in photos if not photo.is_file()]
    if len(missing) == len(photos):
        raise InputError(f"none of the photos in {run.assignments} is there, such as {some_of(missing, 1)}")
    folders, sizes, taken = _folder_names(photos.values()), Counter[str](), set[Path]()
    for photo in chore([photo for photo in photos if photo.is_file()], "sorting", unit=" photos"):
        folder = folders[photos[photo]]
        taken.add(_place(photo, out / folder, link, taken))
        sizes[folder] += 1
    if missing:
        logger.warning("%d photos are no longer there: %s", len(missing), some_of(missing))
    if others := [str(file) for file in sorted(out.glob("*/[!.]*")) if file not in taken]:
        logger.warning("%d files in %s are not from this sorting, and stay: %s", len(others), out, some_of(others))
    logger.info("%s has %d photos in %d folders", out, sizes.total(), len(sizes))
    return dict(sizes)


def _changed(file: Path) -> int:
    return file.stat().st_mtime_ns if file.exists() else 0


def _labelled_photos(run: RunFolder) -> dict[Path, str]:
    pile = run.read_pile()
    exact = {path_key(path): path for path in pile.paths} if pile else {}
    rows = (cells for _, cells in read_table(run.assignments, PATH_COLUMN, LABEL_COLUMN))
    return {Path(exact.get(path_key(path), path)): label for path, label in rows if label != DISCARD}


def _folder_names(labels: Iterable[str]) -> dict[str, str]:
    """A name for each label that is one visible folder on any system, and that no other label shares."""
    wanted = {label: _safe(label) for label in labels}
    folders, used = dict[str, str](), set[str]()
    for label in sorted(wanted, key=lambda label: (wanted[label] != label, label)):
        names = (f"{wanted[label]} ({number})" if number > 1 else wanted[label] for number in count(1))
        folders[label] = next(name for name in names if same_name(name) not in used)
        used.add(same_name(folders[label]))
    return folders


def _safe(label: str) -> str:
    name = _FORBIDDEN.sub("_", label.encode()[:_LONGEST_BYTES].decode(errors="ignore")) or NO_CLASS_FOLDER
    return f"_{name}" if _WINDOWS_DEVICE.fullmatch(name) else name


def _place(photo: Path, folder: Path, link: bool, taken: set[Path]) -> Path:
    """Under its own name or a numbered one. A copy that an earlier sorting made is left as it is."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = os.fsencode(photo.stem)[:_LONGEST_BYTES].decode(errors="ignore")
    names = (f"{stem} ({number}){photo.suffix}" if number > 1 else photo.name for number in count(1))
    for target in (folder / name for name in names if folder / name not in taken):
        if not os.path.lexists(target):
            break
        if target.is_file() and filecmp.cmp(photo, target, shallow=False):
            return target
    if link:
        target.symlink_to(photo.resolve())
        return target
    partial = folder / f".{os.getpid()}{PARTIAL_SUFFIX}"
    try:
        shutil.copy2(photo, partial)
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)
    return target
