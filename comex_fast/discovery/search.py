"""Finds the classes among partly labelled features. docs/method.md describes the steps."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery.bursts import find_bursts, without_small_classes
from comex_fast.discovery.communities import FREE, Graph, communities
from comex_fast.discovery.constants import Constants
from comex_fast.discovery.dissolving import Dissolver
from comex_fast.discovery.groups import group_sums, renumbered
from comex_fast.discovery.joining import joined
from comex_fast.discovery.neighbours import nearby_others
from comex_fast.discovery.outliers import find_outliers
from comex_fast.discovery.refinement import fit_of, refined
from comex_fast.discovery.space import Space

NO_CLASS = -1
_LAST_ROUNDS = 10


class Found(NamedTuple):
    labels: np.ndarray
    """For each row its known class, a new class or NO_CLASS. New classes follow the known ones, largest first."""
    space: Space


@torch.autocast("cpu", enabled=False)
def search(features: Tensor, given: np.ndarray, count: int | None, rng: np.random.Generator) -> Found:
    """features [N, D], and each row's class from 0 or FREE. Without a `count` of new classes, it is estimated."""
    # The search draws random numbers and breaks ties by position, so it gets the rows in an order of their own.
    contents = np.ascontiguousarray(features.numpy())
    order = np.lexsort([given, contents.view(f"V{contents[0].nbytes}")[:, 0]])
    labels, space = _search_in_order(features[order], given[order], count, rng)
    return Found(labels[order.argsort()], space)


def _search_in_order(features: Tensor, given: np.ndarray, count: int | None, rng: np.random.Generator) -> Found:
    bursts = find_bursts(features, given, count)
    found, cosines = _search_joined(features, given, bursts, count, rng)
    true_bursts = without_small_classes(bursts, given, cosines)
    return found if true_bursts.max() == bursts.max() else _search_joined(features, given, true_bursts, count, rng)[0]


def _search_joined(
    features: Tensor, given: np.ndarray, bursts: np.ndarray, count: int | None, rng: np.random.Generator
) -> tuple[Found, np.ndarray]:
    """With each burst as one row. It also gives each burst's cosine with the rest of its group."""
    features = group_sums(normalize(features, dim=-1), bursts)
    given = given[np.unique(bursts, return_index=True)[1]]
    space, constants = Space.fit(features, given, rng), Constants()
    units = space.place(features)
    graph, neighbours = neighbour_graph(units, constants)
    groups = settle(units, graph, given, cut(graph, given, count, constants, rng), count, constants)
    cosines = fit_of(units, groups).own
    is_outlier = find_outliers(features, neighbours, cosines, groups, given, constants.stray)
    if count is None:
        groups = joined(features, units, given, groups)
    labels = _without_clutter(groups, is_outlier, given, count)
    return Found(_largest_first(labels[bursts], int(given.max()) + 1), space), cosines


def neighbour_graph(units: Tensor, constants: Constants) -> tuple[Graph, np.ndarray]:
    """And each row's neighbours. Nearer ones weigh more.

    A rare class must take neighbours from another, however far that is. So an edge that is longer than any of its
    target's own weighs less in proportion.
    """
    rows, wanted = len(units), max(2, round(len(units) ** constants.neighbours_power))
    cosines, neighbours = (part.numpy() for part in nearby_others(units, wanted))
    count, distances = neighbours.shape[1], (1 - cosines).clip(1e-5)
    weights = (distances[neighbours, -1] / distances).clip(max=1) / np.arange(1, count + 1) ** 0.5
    edges = Graph((weights.ravel(), neighbours.ravel(), np.arange(rows + 1) * count), (rows, rows))
    return edges + edges.T, neighbours


def cut(
    graph: Graph, given: np.ndarray, count: int | None, constants: Constants, rng: np.random.Generator
) -> np.ndarray:
    """Communities that are seldom larger than a class. With a `count`, they are fine enough to be as many."""
    resolution = max(constants.least_resolution, len(given) / constants.rows_per_resolution)
    # Rows weigh alike, and not by their degree, so that one with only weak edges joins nothing.
    masses = (1 + constants.label_weight * (given != FREE)) * math.sqrt(resolution * graph.sum()) / len(given)
    while (groups := communities(graph, given, masses, rng)).max() < given.max() + (count or 0):
        masses *= 2**0.25
    return groups


def settle(
    units: Tensor, graph: Graph, given: np.ndarray, groups: np.ndarray, count: int | None, constants: Constants
) -> np.ndarray:
    """From the communities to the classes."""
    fewest = 0 if count is None else int(given.max()) + 1 + count
    groups = Dissolver(units, graph, given, constants).dissolve(groups, fewest)
    return refined(units, given, groups, constants.label_weight, _LAST_ROUNDS, fewest)


def _without_clutter(groups: np.ndarray, is_outlier: np.ndarray, given: np.ndarray, count: int | None) -> np.ndarray:
    """A new group of mostly outliers goes whole. It stays whole where that would leave no class, or too few."""
    is_clutter = np.bincount(groups, is_outlier) > np.bincount(groups) / 2
    is_clutter[: given.max() + 1] = False
    may_go = count is None and not is_clutter.all()
    return np.where(np.where(is_clutter[groups], may_go, is_outlier), NO_CLASS, groups)


def _largest_first(labels: np.ndarray, classes: int) -> np.ndarray:
    is_new = labels >= classes
    new = renumbered(labels[is_new])
    labels[is_new] = classes + np.argsort(-np.bincount(new), kind="stable").argsort()[new]
    return labels
