"""Bursts: near-duplicate images, which in a graph are each other's only neighbours and so pass for classes.

Distances are judged by the spread: the mean cosine distance between two labelled images of one class. A burst is a
small group, much tighter than that, with a gap around it.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery.communities import FREE
from comex_fast.discovery.groups import group_sums, renumbered
from comex_fast.discovery.neighbours import nearby

_LONG = 8
_LARGEST = 20
# Short bursts help to hold a class together, so they are joined only where this share of all images are repeats.
_COMMON = 0.25
_REACH = 0.4
_GAP = 1.25
_LEAST_PER_CLASS = 10
# A burst fits no class if its cosine is under this share of the usual one, or its distance so many times the usual one.
_MISFIT_COSINE, _MISFIT_DISTANCE = 0.6, 4
_ROUNDING = 1e-5


def find_bursts(features: Tensor, given: np.ndarray, count: int | None) -> np.ndarray:
    """Each image's burst, numbered from 0. A lone image is a burst of one, and no burst mixes two values of `given`.

    Nothing is joined if so few would be left of the pile that its classes, `count` of them if known, cannot be found.
    """
    is_labelled, alone = given != FREE, np.arange(len(given))
    if not is_labelled.any():
        return alone
    units = normalize(features, dim=-1)
    units = normalize(units.sub_(units.mean(0)), dim=-1, out=units)
    reach = _REACH * _spread(units[is_labelled], given[is_labelled])
    firsts = alone.copy()
    for group in _isolated_groups(units, reach):
        rows = np.array(sorted(group))
        if _spread(units[rows], np.zeros_like(rows)) < reach:
            _, first, kind = np.unique(given[rows], return_index=True, return_inverse=True)
            firsts[rows] = rows[first][kind]
    if len(np.unique(firsts)) > (1 - _COMMON) * len(firsts):
        firsts = np.where(np.bincount(firsts)[firsts] >= _LONG, firsts, alone)
    if len(np.unique(firsts[~is_labelled])) < _LEAST_PER_CLASS * (count or 2):
        return alone
    return np.unique(firsts, return_inverse=True)[1]


def without_small_classes(bursts: np.ndarray, given: np.ndarray, cosines: np.ndarray) -> np.ndarray:
    """Take apart the long bursts that fit no class, by each one's cosine with its class's centre.

    A small class of very similar images passes for a burst, but it lies in no other class as a burst does.
    """
    usual = np.median(cosines)
    is_misfit = (cosines < _MISFIT_COSINE * usual) | (1 - cosines > _MISFIT_DISTANCE * (1 - usual))
    is_class = (is_misfit & (np.bincount(bursts) >= _LONG))[bursts] & (given == FREE)
    return renumbered(np.where(is_class, len(bursts) + np.arange(len(bursts)), bursts))


def _spread(units: Tensor, labels: np.ndarray) -> float:
    squares = int((np.bincount(labels) ** 2).sum())
    return (squares - float(group_sums(units, labels).square().sum())) / max(1, squares - len(labels))


def _isolated_groups(units: Tensor, reach: float) -> Iterator[set[int]]:
    """Single linkage's small groups with links within `reach` and a gap before the next. Inner ones come first."""
    groups, longest = DisjointSet(), dict[int, float]()
    for distance, row, other in _links(units, _GAP * reach):
        groups.add(row)
        groups.add(other)
        if groups.connected(row, other):
            continue
        for root in groups[row], groups[other]:
            if 1 < groups.subset_size(root) <= _LARGEST and longest[root] < min(reach, distance / _GAP):
                yield groups.subset(root)
        groups.merge(row, other)
        longest[groups[row]] = distance
    for group in groups.subsets():
        if len(group) <= _LARGEST and longest[groups[min(group)]] < reach:
            yield group


def _links(units: Tensor, longest: float) -> Iterator[tuple[float, int, int]]:
    """Cosine distances up to `longest`, shortest first. Each row has enough of them to lead out of any burst."""
    cosines, neighbours = nearby(units, 1 + _LARGEST, searched=2)  # Near copies lie in the nearest cells.
    distances = (1 - cosines).clamp(min=_ROUNDING)
    rows, ranks = torch.nonzero((distances <= longest) & (neighbours != torch.arange(len(units))[:, None])).T
    links = zip(distances[rows, ranks].tolist(), rows.tolist(), neighbours[rows, ranks].tolist(), strict=True)
    return iter(sorted(links))
