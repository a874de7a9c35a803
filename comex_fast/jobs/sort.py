"""`sort`: a folder for each label. It can be stopped, and run again whenever labels have changed."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np

from comex_fast.errors import InputError, some_of
from comex_fast.inference.naming import DISCARD
from comex_fast.io.csv_input import LABEL_COLUMN, PATH_COLUMN, read_table, same_name
from comex_fast.io.csv_output import write_csv
from comex_fast.io.files import check_replaceable, exclusively, is_as_written, own_output
from comex_fast.jobs.adding import locate
from comex_fast.jobs.sorted_folder import LONGEST_BYTES, Photo, SortedFolder
from comex_fast.review.answer_files import PathIndex
from comex_fast.review.reviewing import Review
from comex_fast.runs.folder import RunFolder

logger = logging.getLogger(__name__)
NO_CLASS_FOLDER = "(no class)"
_SKIPPED = "skipped.csv"
_FORBIDDEN = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def sort(path: str | Path, out: Path, link: bool = False) -> dict[str, int]:
    run = RunFolder(path)
    data = run.read_config().data
    run.check_finished()
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file; name a folder")
    for source in filter(None, (data.labelled, data.unlabelled, data.data_dir)):
        if out.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(f"--out {out} is inside {source}, where the copies would count as new photos")

    if run.skipped.exists() and read_table(run.skipped, PATH_COLUMN) and out.resolve() != run.path.resolve():
        check_replaceable(out / _SKIPPED)

    labels, digests = _labels(run)
    folders = _folder_names(label for label in labels.values() if label != DISCARD)
    photos = [Photo.at(own, folders.get(label), digests.get(own)) for own, label in labels.items()]
    with exclusively(run.path / ".sort.lock", f"another process is sorting {run}"):
        folder = SortedFolder(run, out, link)
        if not any(photo.fault is None for photo in photos) and not folder.own:
            raise InputError(f"none of the photos in {run.assignments} is there, such as {some_of(list(labels), 1)}")
        placed, unplaced = folder.arrange(photos)
        if folder.moved_originals and run.pile.exists():
            with suppress(InputError):  # The page and `refine --add` can find them later.
                locate(run.path, out)
    faults = {str(photo.path): photo.fault or "its file has moved" for photo in unplaced}
    _list_skipped(out / _SKIPPED, run.read_skipped() | faults, run)

    sizes = Counter(file.parent.name for file in placed)
    if others := [str(file) for file in sorted(out.glob("*/[!.]*")) if file not in placed]:
        logger.warning("%d files in %s are not from this sorting, and stay: %s", len(others), out, some_of(others))
    logger.info("%s has %d photos in %d folders", out, sizes.total(), len(sizes))
    return dict(sizes)


def _labels(run: RunFolder) -> tuple[dict[str, str], dict[str, int]]:
    """Each photo's label in assignments.csv, or by an answer since, and its digest where the run has that."""
    rows = [cells for _, cells in read_table(run.assignments, PATH_COLUMN, LABEL_COLUMN)]
    if not run.pile.exists():
        return {path: label for path, label in rows}, {}  # noqa: C416 (the rows are lists)
    review = Review(run)
    sorting, pile = review.sorting(strict=True), review.photos.pile
    if is_as_written(run.assignments):  # The run knows it all, and where any moved photo is now.
        labels, is_newer = {}, sorting.is_free
    else:
        index = PathIndex(pile.paths)
        labels = {index.find(path) or path: label for path, label in rows}
        is_newer = review.are_unrefined(sorting) | sorting.is_discarded
    labels |= {pile.paths[row]: sorting.label_of(row) for row in np.flatnonzero(is_newer & sorting.is_free)}
    return labels, dict(zip(pile.paths, sorting.photos.digests, strict=True))


def _list_skipped(table: Path, skipped: dict[str, str], run: RunFolder) -> None:
    """So that nobody takes the sorted folder for all of the pile."""
    if not (skipped or (table.is_file() and is_as_written(table))) or table.resolve() == run.skipped.resolve():
        return
    if skipped:
        logger.warning("%d files are not sorted, and %s says why: %s", len(skipped), table, some_of(sorted(skipped)))
    with own_output(table):
        write_csv(table, ["path", "reason"], sorted(skipped.items()))


def _folder_names(labels: Iterable[str]) -> dict[str, str]:
    """A name for each label that is one visible folder on any system, and that no other label shares."""
    wanted = {label: _safe(label) for label in set(labels)}
    folders, used = dict[str, str](), {_SKIPPED}
    for label in sorted(wanted, key=lambda label: (wanted[label] != label, label)):
        names = (f"{wanted[label]} ({number})" if number > 1 else wanted[label] for number in count(1))
        folders[label] = next(name for name in names if same_name(name) not in used)
        used.add(same_name(folders[label]))
    return folders


def _safe(label: str) -> str:
    name = _FORBIDDEN.sub("_", os.fsencode(label)[:LONGEST_BYTES].decode(errors="ignore")) or NO_CLASS_FOLDER
    return f"_{name}" if _WINDOWS_DEVICE.fullmatch(name) else name
