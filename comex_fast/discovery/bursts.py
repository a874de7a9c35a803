"""Bursts: near-duplicate images, which in a graph are each other's only neighbours and so pass for classes.

Distances are judged by the spread: the mean cosine distance between two labelled images of one class. A burst is a
small group, much tighter than that, with a gap around it. A small class of very similar images looks the same, so
bursts are sought only on request.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery.neighbours import nearest

_LARGEST = 20
_REACH = 0.4
_GAP = 1.25
_LEAST_PER_CLASS = 10
_ROUNDING = 1e-5
# Bursts are sought among this many consecutive files at a time, so the time is linear.
_BLOCK = 16_384


class Bursts(NamedTuple):
    """Each labelled and each unlabelled image's burst, numbered from 0 in each set. A lone image is a burst of one."""

    base: np.ndarray
    pile: np.ndarray

    @property
    def spare(self) -> int:
        """The number of images beyond the first of each burst."""
        return sum(len(bursts) - int(bursts.max()) - 1 for bursts in self)


def find_bursts(base: Tensor, labels: np.ndarray, pile: Tensor, count: int | None) -> Bursts | None:
    """None if so few would be left of the pile that its classes, `count` of them if that is known, cannot be found."""
    base, pile = normalize(base, dim=-1), normalize(pile, dim=-1)
    mean = (base.sum(0) + pile.sum(0)) / (len(base) + len(pile))
    base, pile = (normalize(units.sub_(mean), dim=-1, out=units) for units in (base, pile))
    reach = _REACH * _spread(base, labels)
    bursts = Bursts(_join(base, labels, reach), _join(pile, np.zeros(len(pile)), reach))
    return bursts if bursts.pile.max() + 1 >= _LEAST_PER_CLASS * (count or 2) else None


def directions(features: Tensor, groups: np.ndarray) -> Tensor:
    """[groups, D]: the direction of each group's mean."""
    return normalize(_sums(normalize(features, dim=-1), groups), dim=-1)


def _sums(features: Tensor, groups: np.ndarray) -> Tensor:
    return features.new_zeros(groups.max() + 1, features.shape[1]).index_add_(0, torch.tensor(groups), features)


def _spread(units: Tensor, labels: np.ndarray) -> float:
    squares = int((np.bincount(labels) ** 2).sum())
    return (squares - float(_sums(units, labels).square().sum())) / max(1, squares - len(labels))


def _join(units: Tensor, labels: np.ndarray, reach: float) -> np.ndarray:
    firsts = np.arange(len(units))
    for start in range(0, len(units), _BLOCK):
        for group, longest in _isolated_groups(units[start : start + _BLOCK]):
            rows = start + np.array(list(group))
            if np.ptp(labels[rows]) == 0 and max(longest, _spread(units[rows], np.zeros_like(rows))) < reach:
                firsts[rows] = rows.min()
    return np.unique(firsts, return_inverse=True)[1]


def _isolated_groups(units: Tensor) -> Iterator[tuple[set[int], float]]:
    """Single linkage's small groups that have a gap before their next link, with their longest. Inner ones first."""
    groups, longest = DisjointSet(range(len(units))), np.zeros(len(units))
    for distance, row, other in _links(units):
        if groups.connected(row, other):
            continue
        for root in groups[row], groups[other]:
            if 1 < groups.subset_size(root) <= _LARGEST and distance > _GAP * longest[root]:
                yield groups.subset(root), float(longest[root])
        groups.merge(row, other)
        longest[groups[row]] = distance
    if len(units) <= _LARGEST:  # They are one group by now, which no link leaves.
        yield groups.subset(0), float(longest[groups[0]])


def _links(units: Tensor) -> Iterator[tuple[float, int, int]]:
    """Cosine distances, shortest first. Each row has enough of them to lead out of any burst."""
    cosines, neighbours = nearest(units, 1 + _LARGEST)
    count = neighbours.shape[1]
    distances = (1 - cosines).clamp(min=_ROUNDING).numpy().ravel()
    near = np.argsort(distances, kind="stable")
    return zip(distances[near], near // count, neighbours.numpy().ravel()[near], strict=True)
