"""Gives a manifest to a run of the first release, which knew its images only by a fingerprint of their names."""

import csv
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from comex_fast.data.images import Named
from comex_fast.data.task import Task
from comex_fast.errors import InputError
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.manifest import Manifest

_READ_THEN = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")


def recover_manifest(run: RunFolder, read_task: Callable[[Collection[Named]], Task]) -> Manifest:
    """`read_task` reads today's images without those given. Files that have the run's names are taken as its own."""
    fingerprint, task = run.read_description()["data_fingerprint"], read_task(())
    if task.fingerprint() == fingerprint:
        return Manifest.of(task)

    # This release reads files that the first one skipped, such as HEIC.
    skipped, images = _listed_names(run.skipped), task.images
    named = (images.named(row) for row in range(len(images)))
    left_out = frozenset(pair for pair in named if pair[0] in skipped or not pair[0].lower().endswith(_READ_THEN))
    task = read_task(left_out)
    if task.fingerprint() == fingerprint:
        return Manifest.of(task, left_out)

    # Photos may also have been added to the pile since.
    assigned = _listed_names(run.assignments)
    is_old = np.array([task.images.file_name(row) in assigned for row in task.novel])
    if replace(task, novel=task.novel[is_old]).fingerprint() == fingerprint:
        added = frozenset(task.images.named(row) for row in task.novel[~is_old])
        return Manifest.of(read_task(left_out | added), left_out)
    raise InputError(f"the training images are not those that {run.path} was trained on")


def _listed_names(table: Path) -> set[str]:
    if not table.exists():
        return set()
    with table.open(encoding="utf-8", errors="replace", newline="") as file:
        return {row[0].rpartition(os.sep)[2] for row in csv.reader(file) if row}
