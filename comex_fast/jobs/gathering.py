"""Gathers what a run's results are made from: from its images, or from what a run on photos has stored."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image

from comex_fast.config import Config
from comex_fast.data.decoding.pictures import SMALLEST_SIDE
from comex_fast.data.decoding.probing import read_photo
from comex_fast.data.file_names import pack_names, unpack_names
from comex_fast.data.images import Images
from comex_fast.data.task import UNKNOWN, Task, Truth
from comex_fast.errors import InputError, some_of
from comex_fast.evaluation.scoring import Labelled
from comex_fast.features.sources import FeatureSource
from comex_fast.inference.naming import Classes, Naming
from comex_fast.inference.predictor import Predictor
from comex_fast.io.csv_input import PATH_COLUMN, read_table
from comex_fast.methods.model import Model
from comex_fast.review.answer_files import PathIndex
from comex_fast.runs.folder import RunFolder, read_survey, read_tensors, write_tensors
from comex_fast.runs.manifest import Manifest
from comex_fast.runs.pile import NO_CLASS, Pile

# Enough to place each base class's centre in the report.
_KNOWN_PER_CLASS = 20


@dataclass(frozen=True)
class Gathered:
    pile: Pile
    test: Labelled
    novel_names: list[str]
    """The true ones, for the report."""
    manifest: Manifest | None = None
    images: Images | None = None
    """These two are given where the images have been read."""
    skipped: dict[str, str] | None = None
    notes: list[str] = field(default_factory=list)
    """They join the warnings."""

    def reader(self) -> Callable[[str], Image.Image]:
        images = self.images
        row_of = {path: row for row, path in enumerate(images.paths)} if images else {}
        digest_of = dict(zip(self.pile.paths, self.pile.digests.tolist(), strict=True))

        def read(path: str) -> Image.Image:
            if images and path in row_of:
                return images.read(row_of[path], SMALLEST_SIDE)
            return read_photo(path, digest_of[path], SMALLEST_SIDE)

        return read


def gather(
    run: RunFolder, config: Config, model: Model, task: Task, truth: Truth, manifest: Manifest, source: FeatureSource
) -> Gathered:
    """Every rank calls this, because they share the encoding."""
    known = (
        np.arange(len(task.base))
        if config.is_open
        else _first_of_each(task.base_labels, _KNOWN_PER_CLASS * config.execution.report)
    )
    free = np.concatenate([task.novel, task.copies])
    free_features, test_features, known_features = map(source.features, (free, truth.test, task.base[known]))
    is_read, is_test_read = (~np.isin(rows, list(source.damaged)) for rows in (free, truth.test))

    own_names = Classes(task.base_names, config.data.classes.novel).own_names
    groups = Predictor(model, config, Naming.of(own_names, len(task.base_names))).groups(free_features)
    places = manifest.pile_places(task.images.digests[free])
    if survey := read_survey(run.survey):
        # The classifier cannot say "no class", and it may have no room for the smallest of the survey's clusters.
        surveyed = survey.labels[places]
        stands = (surveyed == NO_CLASS) if config.has_heads else ~np.isin(surveyed, groups)
        groups = np.where((places >= 0) & stands, surveyed, groups)
    labels = task.base_labels[known]
    true_labels = np.append(truth.novel_labels, np.full(len(task.copies), UNKNOWN))
    pile = Pile.of(task.images.take(task.base[known]), known_features, labels, known=labels)
    pile += Pile.of(task.images.take(free), free_features, groups, truth=true_labels, is_waiting=places < 0).take(
        is_read
    )
    if config.data.labelled:
        rows, labels = np.append(truth.test, task.base), np.append(truth.test_labels, task.base_labels)
        pile = pile.with_copies_of(task.images.digests[rows], labels)
        pile = pile.continuing(earlier) if (earlier := run.read_pile() or run.read_added()) else _checked(run, pile)
    test = Labelled(test_features, truth.test_labels).take(is_test_read)
    return Gathered(pile, test, truth.novel_names, manifest, task.images, task.skipped(source.damaged))


def gather_stored(run: RunFolder, pile: Pile) -> Gathered:
    if not run.held_out.exists():  # A run of format 1 gets it from `report`.
        return Gathered(pile, Labelled(torch.zeros(0, pile.features.shape[1]), np.zeros(0, np.int64)), [])
    stored = read_tensors(run.held_out)
    return Gathered(
        pile, Labelled(stored["features"], stored["labels"].numpy()), unpack_names(stored["novel_names"].numpy())
    )


def store_held_out(run: RunFolder, gathered: Gathered) -> None:
    tensors = {
        "labels": torch.tensor(gathered.test.labels),
        "novel_names": torch.tensor(pack_names(gathered.novel_names)),
    }
    write_tensors(run.held_out, tensors | {"features": gathered.test.features})


def _checked(run: RunFolder, pile: Pile) -> Pile:
    """Refuse to go on without added photos, where assignments.csv is the only record of them that is left."""
    has_added = run.old_refinement.exists() or run.journal.note("has_added", False)
    if not (has_added and run.assignments.exists()):
        return pile
    listed = [path for _, (path,) in read_table(run.assignments, PATH_COLUMN)]
    index, names = PathIndex(pile.paths), {path.rpartition(os.sep)[2] for path in pile.paths}
    if lost := [path for path in listed if not index.find(path) and path.rpartition(os.sep)[2] not in names]:
        raise InputError(
            f"{run.pile} is lost, and with it {len(lost)} added photos: {some_of(lost)}. Put that file back. Or move "
            f"{run.assignments.name} away, run this command again, and add them again with `refine --add`"
        )
    return pile


def _first_of_each(labels: np.ndarray, count: int) -> np.ndarray:
    """Positions in `labels`."""
    order = labels.argsort(kind="stable")
    rank_in_class = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return order[rank_in_class < count]
