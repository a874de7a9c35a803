"""A first look at a pile: which images belong to known classes, how many novel classes there are, and how large.

Labelled and unlabelled images form one nearest-neighbour graph. It is cut into communities, with the labelled images
held in their classes. Those are merged for as long as two are linked by more than a threshold. With the labels hidden,
the known classes show which thresholds give whole classes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery.bursts import Bursts, directions
from comex_fast.discovery.communities import FREE, Graph, Merge, communities, merges
from comex_fast.discovery.matching import is_matched
from comex_fast.discovery.neighbours import graph_neighbours
from comex_fast.discovery.whitening import Whitening

# A threshold means the same only among graphs of a similar density, so a larger pile is sampled.
_SAMPLE = 3000
_SAMPLE_PER_CLASS = 100
_MOST_NEIGHBOURS = 20
_SHRINKAGE = 0.35
_USUAL_THRESHOLD = 0.075
_THRESHOLDS = _USUAL_THRESHOLD * 2 ** (np.arange(-12, 7) / 4)
# This is wide, because two similar known classes would otherwise have every novel class split.
_PROBE_SLACK = 0.25
_PROBE_NOISE = 0.05
_MARGIN = 4


class Survey(NamedTuple):
    labels: np.ndarray
    """For each unlabelled image, a base class or a novel cluster. Those follow the base classes, largest first."""
    novel_classes: int
    threshold: float
    thresholds: np.ndarray
    probe_scores: np.ndarray
    """At each threshold, the share of the labelled images that are grouped rightly when their labels are hidden."""
    counts: np.ndarray
    """At each threshold, the number of novel classes."""


def survey(base: Tensor, base_labels: np.ndarray, pile: Tensor, count: int | None, seed: int) -> Survey:
    """base [Nb, D] with labels [Nb], and pile [Nn, D]. Without a `count` of novel classes, it is estimated."""
    rng, classes = np.random.default_rng(seed), int(base_labels.max()) + 1
    base_rows, pile_rows = _sample(base_labels, len(pile), count or 0, rng)
    whitening = Whitening(base.shape[1])
    whitening.fit(base[base_rows], torch.from_numpy(base_labels[base_rows]), pile[pile_rows], _SHRINKAGE)
    units = normalize(whitening(torch.cat([base[base_rows], pile[pile_rows]])))
    graph, given = _graph(units), np.concatenate([base_labels[base_rows], np.full(len(pile_rows), FREE)])

    free = np.full_like(given, FREE)
    hidden = _at_thresholds(merges(graph, communities(graph, free, _fine(graph), rng), free))
    scores = np.array([is_matched(groups[: len(base_rows)], base_labels[base_rows]).mean() for groups in hidden])
    steps = list(merges(graph, _pieces(graph, given, count or 0, rng), given))
    found = _at_thresholds(iter(steps))
    if count is None:
        chosen = _choose_threshold(scores, classes)
        groups, threshold = found[chosen], _THRESHOLDS[chosen]
    else:
        groups, threshold = next(step for step in steps if step.groups.max() + 1 == classes + count)

    labels = _nearest_centres(units, groups, pile, whitening)
    lost = ~np.isin(groups[len(base_rows) :], labels) & (groups[len(base_rows) :] >= classes)
    labels[pile_rows[lost]] = groups[len(base_rows) :][lost]  # A cluster that is no image's nearest keeps its own.
    counts = np.array([groups.max() + 1 - classes for groups in found])
    novel_classes = int(groups.max()) + 1 - classes
    return Survey(_largest_first(labels, classes), novel_classes, float(threshold), _THRESHOLDS, scores, counts)


def survey_bursts(
    base: Tensor, base_labels: np.ndarray, pile: Tensor, count: int | None, seed: int, bursts: Bursts
) -> Survey:
    """As `survey`, with each burst counted as one image."""
    labels = base_labels[np.unique(bursts.base, return_index=True)[1]]
    found = survey(directions(base, bursts.base), labels, directions(pile, bursts.pile), count, seed)
    return found._replace(labels=_largest_first(found.labels[bursts.pile], int(labels.max()) + 1))


def _sample(labels: np.ndarray, pile: int, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the two sets, in their proportion. Every class keeps a few, and the pile enough for `count`."""
    sizes = np.bincount(labels)
    share = min(1, max(_SAMPLE, _SAMPLE_PER_CLASS * (len(sizes) + count)) / (len(labels) + pile))
    by_class = np.split(labels.argsort(kind="stable"), sizes.cumsum()[:-1])
    base_rows = np.concatenate([rng.permutation(rows)[: max(20, round(share * len(rows)))] for rows in by_class])
    return base_rows, np.sort(rng.permutation(pile)[: max(_SAMPLE // 3, 20 * count, round(share * pile))])


def _graph(units: Tensor) -> Graph:
    """Nearer neighbours weigh more. A small set has fewer of them, so that they stay within a class."""
    rows = len(units)
    wanted = min(_MOST_NEIGHBOURS, max(2, int(0.6 * rows**0.5)))
    neighbours = graph_neighbours(units, 1 + wanted, 1).numpy()
    count = neighbours.shape[1]
    weight_by_rank = np.arange(count).clip(1) ** -0.5
    is_other = neighbours != np.arange(rows)[:, None]
    weights = (weight_by_rank * is_other).ravel()
    edges = Graph((weights, neighbours.ravel(), np.arange(rows + 1) * count), (rows, rows))
    return edges + edges.T


def _fine(graph: Graph) -> float:
    """A resolution at which a known class does not swallow a novel one beside it."""
    return max(3, graph.shape[0] / 500)


def _pieces(graph: Graph, given: np.ndarray, fewest: int, rng: np.random.Generator) -> np.ndarray:
    """The known classes from a fine cut, and at least `fewest` novel groups from a coarse cut of what they leave."""
    classes, scale = int(given.max()) + 1, 1.0
    while True:
        groups = communities(graph, given, scale * _fine(graph), rng)
        if len(novel := np.flatnonzero(groups >= classes)):
            rest, resolution = graph[novel][:, novel], scale * max(1, len(novel) / 1000)
            groups[novel] = classes + communities(rest, given[novel], resolution, rng)
        if groups.max() + 1 >= classes + fewest:
            return groups
        scale *= 2**0.5


def _at_thresholds(steps: Iterator[Merge]) -> list[np.ndarray]:
    """For each threshold, the groups when no link first reaches it."""
    found, step = [], next(steps)
    for threshold in _THRESHOLDS[::-1]:
        while step.next_link >= threshold:
            step = next(steps)
        found.append(step.groups)
    return found[::-1]


def _choose_threshold(scores: np.ndarray, classes: int) -> int:
    """The usual one, or a lower one if the known classes lie far apart; but one that recovers most of them."""
    apart_from = _THRESHOLDS[scores >= scores.max() - _PROBE_NOISE][0]
    trust = (classes - 1) / (classes + 1)
    wanted = _USUAL_THRESHOLD * min(1, _MARGIN * apart_from / _USUAL_THRESHOLD) ** trust
    good = np.flatnonzero(scores >= scores.max() - _PROBE_SLACK)
    return int(good[np.abs(np.log(_THRESHOLDS[good] / wanted)).argmin()])


def _nearest_centres(units: Tensor, groups: np.ndarray, pile: Tensor, whitening: Whitening) -> np.ndarray:
    centres = directions(units, groups)
    return torch.cat([(whitening(chunk) @ centres.T).argmax(1) for chunk in pile.split(1024)]).numpy()


def _largest_first(labels: np.ndarray, classes: int) -> np.ndarray:
    order = classes + np.argsort(-np.bincount(labels)[classes:], kind="stable")
    return np.concatenate([np.arange(classes), order]).argsort()[labels]
