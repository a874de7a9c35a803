"""The questions whose answers would settle the most photos."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Literal, NamedTuple

import numpy as np
from torch.nn.functional import normalize

from comex_fast.discovery.groups import group_sums
from comex_fast.discovery.separation import are_halves
from comex_fast.review.sorting import Sorting

_LEAST_DOUBT = 0.05
IN_DOUBT = 0.5
"""A photo counts as in doubt from here on."""
# Past this cosine between their centres, two clusters are worth a yes or no from a user who has not named them.
_ALIKE = 0.3


class Question(NamedTuple):
    kind: Literal["what", "same"]
    """what: which label has this photo? same: are these two photos of one class?"""
    paths: tuple[str, ...]
    labels: tuple[str, ...]
    """What each photo is called now."""
    photos: int
    """About how many photos the answer may settle."""
    names_cluster: bool
    """Whether the first photo stands for a whole unnamed cluster."""


def next_questions(sorting: Sorting, count: int) -> list[Question]:
    """The most useful first: unnamed clusters by size, and then the photos with the most doubt around them."""
    return list(islice(chain(_about_clusters(sorting), _about_photos(sorting)), count))


def _about_clusters(sorting: Sorting) -> Iterator[Question]:
    """A name says more than a yes or no, so that comes first only where the answer is probably yes."""
    paths, units, places = sorting.photos.pile.paths, sorting.photos.units, sorting.places
    centres, sizes = normalize(group_sums(units, places), dim=-1), np.bincount(places)
    kinds = np.array([sorting.kind(label) for label in sorting.labels[: len(sizes)]])
    is_class, later = ~np.isin(kinds, ["rejected", "discarded"]) & (sizes > 0), []
    for place in np.argsort(-sizes, kind="stable").tolist():
        if kinds[place] != "unnamed" or not sizes[place]:
            continue
        label, size = sorting.labels[place], int(sizes[place])
        path = paths[sorting.members(label)[0]]
        # Of two unnamed clusters, the smaller is asked about. A no is stored as a correction, so it is asked once.
        is_other = is_class & (
            (kinds != "unnamed") | (sizes > size) | ((sizes == size) & (np.arange(len(sizes)) < place))
        )
        cosines = np.where(is_other, (centres @ centres[place]).numpy(), -1)
        if cosines.max() > _ALIKE and not sorting.is_corrected[places == place].any():
            others = np.flatnonzero(places == cosines.argmax())
            example = others[(units[others] @ centres[cosines.argmax()]).argmax()]
            question = Question("same", (path, paths[example]), (label, sorting.label_of(example)), size, True)
            if are_halves(units[places == place], units[others]):
                yield question
            else:
                later.append(question)
        yield Question("what", (path,), (label,), size, True)
    yield from later


def _about_photos(sorting: Sorting) -> Iterator[Question]:
    """Each is chosen as if those before it had been answered."""
    spreader = sorting.photos.spreader
    is_unnamed = np.array([sorting.kind(label) == "unnamed" for label in sorting.labels])[sorting.places]
    doubts = np.where(is_unnamed, 0, sorting.doubts)
    while (doubts > _LEAST_DOUBT).any():
        row = int(np.where(doubts > _LEAST_DOUBT, spreader.spread(doubts) * doubts**0.25, -1).argmax())
        reach = spreader.spread(np.arange(len(doubts)) == row)
        settled = doubts * reach / (reach + _LEAST_DOUBT)
        doubts -= settled
        doubts[row] = 0
        photos = max(1, round(float(settled.sum())))
        yield Question("what", (sorting.photos.pile.paths[row],), (sorting.label_of(row),), photos, False)
