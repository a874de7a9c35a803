"""Which other photos follow those that a user has labelled. They go to that label, and nowhere else."""

import numpy as np

from comex_fast.inference.naming import DISCARD
from comex_fast.review.sorting import Sorting

MOST_DOUBTFUL = 5
"""For each photo that is moved, so many may follow on the propagation's word alone."""
# Any further one must lie this many times farther from every photo that stays than from one that was given the label.
_LEAD = 1.3


def followers(before: Sorting, after: Sorting, labels: dict[int, int | None], is_asked: bool) -> dict[int, int]:
    """By digest, the class that each goes to once these photos have these classes, or none that the user gave.

    A question's photo is typical of those around it, so all that the propagation gives its label follow. A photo that
    the user picks out is often an odd one, amid photos that are right.
    """
    photos, row_of = after.photos, after.photos.row_of
    labelled = np.array([row_of[digest] for digest, number in labels.items() if number is not None], np.int64)
    labelled = labelled[~after.is_discarded[labelled]]
    withdrawn = [row_of[own] for own in labels if labels[own] is None]
    if not (len(labelled) or withdrawn):
        return {}
    wanted, places = after.propagated.labels, after.places
    would_go = (wanted != places) & (wanted != after.labels.index(DISCARD)) & ~after.is_corrected & ~after.is_discarded
    would_go &= after.is_free & (photos.first_rows == np.arange(len(places)))
    would_go &= ~photos.among(after.said.taken_back)

    # The photos that followed a label are set free when the user takes it back, or changes it.
    lapsed = after.place_of_class[[before.corrections[digest] for digest in labels if digest in before.corrections]]
    is_freed = would_go & photos.among(after.said.moved) & np.isin(places, lapsed)
    rows = [*withdrawn, *np.flatnonzero(is_freed & (bool(withdrawn) | np.isin(wanted, places[labelled])))]
    for place, count in zip(*np.unique(places[labelled], return_counts=True), strict=True):
        drawn = np.flatnonzero(would_go & (wanted == place))
        rows += list(drawn if is_asked else _surest(after, drawn, place, MOST_DOUBTFUL * count))
    return {photos.digests[row]: after.class_for(after.labels[wanted[row]], int(after.starts[row])) for row in rows}


def _surest(sorting: Sorting, rows: np.ndarray, place: int, least: int) -> np.ndarray:
    """Those that clearly belong to the label in this place, or the `least` best if they are fewer."""
    if len(rows) <= least:
        return rows
    units, places = sorting.photos.units, sorting.places
    examples = np.flatnonzero((places == place) & (sorting.is_corrected | ~sorting.is_free))
    stays = np.isin(places, places[rows])
    stays[rows] = False
    if not stays.any():
        return rows[:least]
    to_example = (units[rows] @ units[examples].T).amax(1).numpy()
    to_staying = (units[rows] @ units[np.flatnonzero(stays)].T).amax(1).numpy()
    leads = (1 - to_staying) - _LEAD * (1 - to_example)
    return rows[np.argsort(-leads, kind="stable")[: max(least, (leads > 0).sum())]]
