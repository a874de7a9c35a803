"""Brings a run's pile up to date: its new photos get a group, and all of them the user's answers."""

import logging
from dataclasses import replace

import numpy as np
import torch

from comex_fast.discovery.added_rows import place_added_rows
from comex_fast.review.reviewing import Review
from comex_fast.review.sorting import Sorting
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.pile import NO_CLASS, Pile

logger = logging.getLogger(__name__)


def with_present_labels(run: RunFolder, pile: Pile) -> tuple[Pile, list[str]]:
    """The pile with each photo's group now, and each group's label. The run stores any change of its photos at once."""
    review = Review(run, pile)
    with review.lock:
        review.note_moves(run.read_pile())
        sorting = review.sorting(strict=True)
        if outdated := len(review.removed()):
            logger.warning(
                "A CSV file was saved from an older copy, and %d newer answers were kept. To take them back, "
                "say so on the review page; or blank the label and keep the path, or give a cluster its own name",
                outdated,
            )
        is_placed = pile.is_waiting.any()
        pile = _with_newcomers_placed(sorting) if is_placed else pile
        run.write_pile(pile)
        # Only now may names.csv get rows for the clusters that the pile has brought.
        clusters = max(sorting.classes.clusters, int(pile.first_groups.max()) + 1 - len(sorting.classes.base_names))
        run.journal.write(
            clusters=clusters, has_added=bool(pile.is_added.any()) or run.journal.note("has_added", False)
        )
        sorting = Review(run, pile).sorting() if is_placed else sorting
    return replace(pile, groups=sorting.groups, is_corrected=sorting.is_corrected), sorting.class_labels[:-2]


def _with_newcomers_placed(sorting: Sorting) -> Pile:
    """They join the classes as the user has left them. One that is like the discarded photos gets no class."""
    pile, first_free = sorting.photos.pile, len(sorting.classes.own_names)
    is_gone = sorting.is_discarded & ~pile.is_waiting
    groups = np.where(is_gone, np.where(sorting.numbers < 0, sorting.starts, sorting.numbers), sorting.numbers)
    placed = place_added_rows(torch.from_numpy(pile.features), groups, pile.is_waiting, first_free)
    is_kept = np.isin(placed, sorting.numbers[~is_gone & ~pile.is_waiting]) | (placed >= first_free)
    has_changed = pile.is_waiting | ((placed != groups) & ~is_gone)
    first_groups = np.where(has_changed, np.where(is_kept, placed, NO_CLASS), pile.first_groups)
    found = max(0, int(placed.max()) + 1 - first_free)
    logger.info("Placed %d new photos, and found %d new classes among them", pile.is_waiting.sum(), found)
    groups = np.where(pile.is_waiting, first_groups, pile.groups)
    return replace(pile, first_groups=first_groups, groups=groups, is_waiting=np.zeros(len(pile), bool))
