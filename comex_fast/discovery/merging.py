"""Joins the pieces of a fine cut of the neighbour graph, for as long as two are likely to be of one class."""

import heapq
import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from comex_fast.discovery.communities import FREE, Graph, coarsen
from comex_fast.discovery.groups import group_sums, renumbered

# Past this size, a group's links are measured well enough that more rows change nothing.
_LARGE = 60
# Fewer labelled rows than this say little about where a class ends.
_FEW_LABELS = 8
_MOST_LEAK = 0.42
_LEAST_SHARE = 0.003
_USUAL_TIGHTNESS = 0.45


@dataclass
class _Group:
    size: int
    labelled: int
    total: np.ndarray
    """The sum of its unit rows."""
    volume: float
    """The weight of its rows' edges."""
    outside: float
    """The weight of those that lead out of it."""
    links: dict[int, float]
    """The same for each other group."""
    version: int = 0

    @property
    def tightness(self) -> float:
        """The mean cosine between two of its rows. A single row counts as usual."""
        pairs = self.size * (self.size - 1)
        return max(0.01, (float(self.total @ self.total) - self.size + _USUAL_TIGHTNESS) / (pairs + 1))


def merged(graph: Graph, units: Tensor, pieces: np.ndarray, given: np.ndarray, fewest: int) -> np.ndarray:
    """Each row's group, of which at least `fewest` remain. The known classes keep their numbers and stay apart."""
    classes, groups = int(given.max()) + 1, _groups(graph, units, pieces, given)
    usual = float(np.median(np.array([group.tightness for group in groups.values()])[pieces]))
    waiting: list[tuple[float, int, int, int, int]] = []

    def consider(first: int, second: int) -> None:
        keeper, other = sorted((first, second))
        affinity = _affinity(groups[keeper], groups[other], usual, groups[keeper].links[other])
        if other >= classes and affinity > 0:
            heapq.heappush(waiting, (-affinity, keeper, other, groups[keeper].version, groups[other].version))

    def likeliest() -> tuple[int, int] | None:
        while waiting:
            _, keeper, other, *versions = heapq.heappop(waiting)
            if keeper in groups and other in groups and versions == [groups[keeper].version, groups[other].version]:
                return keeper, other
        return None

    for number, group in groups.items():
        for other in group.links:
            if other > number:
                consider(number, other)
    home = np.arange(len(groups))
    while len(groups) > fewest and (pair := likeliest() or _leakiest(groups, classes)):
        keeper, other = pair
        _absorb(groups, keeper, other)
        home[home == other] = keeper
        for neighbour in groups[keeper].links:
            consider(keeper, neighbour)
    return renumbered(home)[pieces]


def _affinity(first: _Group, second: _Group, usual: float, weight: float) -> float:
    """Above 0 where two groups that are joined by edges of this weight are more likely one class than two.

    The weights are fitted; docs/method.md says on what.
    """
    link = weight / math.sqrt(first.volume * second.volume)
    share_of_smaller = weight / min(first.volume, second.volume)
    sizes = min(first.size, _LARGE) * min(second.size, _LARGE)
    # Where much of a class is labelled, a group without any of its labels is less likely to be a part of it.
    labelled_share = first.labelled / first.size * min(1, first.labelled / _FEW_LABELS)
    return (
        18.2
        + 3.4 * math.log(link + _LEAST_SHARE)
        - math.log(share_of_smaller + _LEAST_SHARE)
        - 1.4 * math.log(sizes)
        + 1.5 * math.log(first.tightness * second.tightness / usual**2)
        - 7 * labelled_share
    )


def _leakiest(groups: dict[int, _Group], classes: int) -> tuple[int, int] | None:
    """A new group whose edges mostly lead out of it, and the group that they lead to most. The lower number is first.

    The pieces of a very large class are like that, though no two of them are linked much.
    """
    leaks = ((group.outside / group.volume, number) for number, group in groups.items() if number >= classes)
    leak, number = max(leaks, default=(0.0, 0))
    if leak < _MOST_LEAK:
        return None
    _, other = max((weight / math.sqrt(groups[other].volume), other) for other, weight in groups[number].links.items())
    return min(number, other), max(number, other)


def _groups(graph: Graph, units: Tensor, pieces: np.ndarray, given: np.ndarray) -> dict[int, _Group]:
    between, totals = coarsen(graph, pieces), group_sums(units, pieces).double().numpy()
    sizes, labelled = np.bincount(pieces).tolist(), np.bincount(pieces, given != FREE).astype(int).tolist()
    groups = {}
    for number, size in enumerate(sizes):
        edges = slice(between.indptr[number], between.indptr[number + 1])
        links = dict(zip(between.indices[edges].tolist(), between.data[edges].tolist(), strict=True))
        volume = sum(links.values())
        links.pop(number, None)
        groups[number] = _Group(size, labelled[number], totals[number], volume, sum(links.values()), links)
    return groups


def _absorb(groups: dict[int, _Group], keeper: int, other: int) -> None:
    kept, gone = groups[keeper], groups.pop(other)
    kept.size += gone.size
    kept.total += gone.total
    kept.volume += gone.volume
    kept.outside += gone.outside - 2 * kept.links[other]
    kept.version += 1
    for neighbour, weight in gone.links.items():
        del groups[neighbour].links[other]
        if neighbour != keeper:
            kept.links[neighbour] = groups[neighbour].links[keeper] = kept.links.get(neighbour, 0) + weight
