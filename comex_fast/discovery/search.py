"""Finds the classes among partly labelled features. docs/method.md describes the steps."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery.bursts import LONG_BURST, find_bursts
from comex_fast.discovery.communities import FREE, Graph, communities
from comex_fast.discovery.groups import group_sums, renumbered
from comex_fast.discovery.merging import merged
from comex_fast.discovery.neighbours import nearest_others
from comex_fast.discovery.outliers import find_outliers
from comex_fast.discovery.refinement import Refiner
from comex_fast.discovery.space import Space, denoised

NO_CLASS = -1
_GRAPH_NEIGHBOURS = 10
_NEIGHBOURS = 30
_GAP = 4
_ROWS_FOR_EACH_RESOLUTION = 150


class Found(NamedTuple):
    labels: np.ndarray
    """For each row its known class, a new class or NO_CLASS. New classes follow the known ones, largest first."""
    space: Space


@torch.autocast("cpu", enabled=False)
def search(features: Tensor, given: np.ndarray, count: int | None, rng: np.random.Generator) -> Found:
    """features [N, D], and each row's class from 0 or FREE. Without a `count` of new classes, it is estimated."""
    bursts = find_bursts(features, given, count)
    found, cosines = _search_joined(features, given, bursts, count, rng)
    # A small class of very similar images passes for a burst, but it lies in no other class as a burst does.
    usual = np.median(cosines)
    is_misfit = (cosines < 0.6 * usual) | (1 - cosines > _GAP * (1 - usual))
    is_class = (is_misfit & (np.bincount(bursts) >= LONG_BURST))[bursts] & (given == FREE)
    if not is_class.any():
        return found
    bursts = renumbered(np.where(is_class, len(bursts) + np.arange(len(bursts)), bursts))
    return _search_joined(features, given, bursts, count, rng)[0]


def _search_joined(
    features: Tensor, given: np.ndarray, bursts: np.ndarray, count: int | None, rng: np.random.Generator
) -> tuple[Found, np.ndarray]:
    """With each burst as one row. It also gives each burst's cosine with the rest of its group."""
    classes = int(given.max()) + 1
    if bursts.max() + 1 < len(bursts):
        features = group_sums(normalize(features, dim=-1), bursts)
        given = given[np.unique(bursts, return_index=True)[1]]
    space = Space.fit(features, given, rng)
    units = space.place(features)
    neighbours, near_ones = _neighbours(denoised(units))
    refiner = Refiner(units, near_ones, given)
    graph = _graph(refiner.neighbours)
    pieces = communities(graph, given, max(3, len(given) / _ROWS_FOR_EACH_RESOLUTION), rng)

    def grouped(fewest: int, most: float) -> np.ndarray:
        groups = refiner.refined(merged(graph, units, pieces, given, fewest), 3)
        groups = refiner.with_parts_of_known_classes(groups, fewest)
        groups = refiner.without_weak(refiner.with_halves_joined(groups, fewest), fewest, most)
        return refiner.refined(refiner.with_halves_joined(groups, fewest), 10)

    wanted = classes + (count or 0)
    groups = grouped(0, math.inf if count is None else wanted)
    if groups.max() + 1 < wanted:
        groups = _split_until(refiner.without_scraps(grouped(wanted, wanted), groups), units, given, wanted)
    cosines = refiner.fit(groups).own
    outliers = find_outliers(features, neighbours, cosines, groups, given)
    is_clutter = np.bincount(groups, outliers) > np.bincount(groups) / 2
    is_clutter[:classes] = False
    # A group of mostly outliers goes whole. It stays whole where that would leave no class, or fewer than asked for.
    may_go = count is None and not is_clutter.all()
    outliers[is_clutter[groups]] = may_go
    return Found(_largest_first(np.where(outliers, NO_CLASS, groups)[bursts], classes), space), cosines


def _neighbours(units: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Each row's nearest others, and the same with the row itself in place of those that lie across a gap.

    A class with few rows must take some neighbours from another, however far that is.
    """
    cosines, neighbours = (part.numpy() for part in nearest_others(units, _NEIGHBOURS))
    distances = (1 - cosines).clip(1e-5)
    usual = distances[:, :3].max(1)
    is_near = distances <= _GAP * np.maximum(usual, np.median(usual))[neighbours]
    return neighbours, np.where(is_near, neighbours, np.arange(len(units))[:, None])


def _graph(neighbours: np.ndarray) -> Graph:
    """Nearer neighbours weigh more. A small set has fewer of them, so that they stay within a class."""
    rows = len(neighbours)
    neighbours = neighbours[:, : min(_GRAPH_NEIGHBOURS, max(2, int(0.6 * rows**0.5)))]
    count = neighbours.shape[1]
    weights = np.tile(np.arange(1, count + 1) ** -0.5, rows)
    edges = Graph((weights, neighbours.ravel(), np.arange(rows + 1) * count), (rows, rows))
    return edges + edges.T


def _split_until(groups: np.ndarray, units: Tensor, given: np.ndarray, wanted: int) -> np.ndarray:
    """Halve the largest set of unlabelled rows along its main axis, until there are `wanted` groups."""
    groups, classes = groups.copy(), int(given.max()) + 1
    while groups.max() + 1 < wanted:
        free = np.bincount(groups, given == FREE)
        largest = (free - (np.arange(len(free)) >= classes)).argmax()  # A new group must keep a row.
        rows = np.flatnonzero((groups == largest) & (given == FREE))
        centred = units[rows] - units[rows].mean(0)
        along = centred @ torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
        groups[rows[along.argsort().numpy()[len(rows) // 2 :]]] = groups.max() + 1
    return groups


def _largest_first(labels: np.ndarray, classes: int) -> np.ndarray:
    is_new = labels >= classes
    new = renumbered(labels[is_new])
    labels[is_new] = classes + np.argsort(-np.bincount(new), kind="stable").argsort()[new]
    return labels
