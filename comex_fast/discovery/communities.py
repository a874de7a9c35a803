"""Communities of a weighted graph by modularity (Louvain; Blondel et al. 2008), where some nodes' classes are given.

Modularity counts the weight inside communities beyond what chance would put there. So it neither fixes the number of
communities nor evens out their sizes. Its resolution weighs that chance term: a higher one gives smaller communities.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array as Graph

FREE = -1
_ANY_LINK = 1e-9
_LABELS_DOUBT = 0.7


class Merge(NamedTuple):
    groups: np.ndarray
    next_link: float
    """That of the two groups that would merge next, or 0 at the end."""


def communities(graph: Graph, given: np.ndarray, resolution: float, rng: np.random.Generator) -> np.ndarray:
    """Each node's community. Nodes `given` class c stay in community c, and the others' numbers follow those."""
    classes, is_free = int(given.max(initial=FREE)) + 1, given == FREE
    nodes = np.where(is_free, classes + is_free.cumsum() - 1, given)
    return _optimise(coarsen(graph, nodes), classes, resolution, rng)[nodes]


def merges(graph: Graph, groups: np.ndarray, given: np.ndarray) -> Iterator[Merge]:
    """The groups as they are, and then after each merge of the most linked two. Given classes stay apart.

    Two groups' link is the share of each one's edge weight that leads to the other, as a geometric mean. Unlike
    modularity it ignores the rest of the graph, so a class that makes up most of a pile can stay whole.
    """
    classes = int(given.max()) + 1
    labelled = np.bincount(given[given != FREE], minlength=classes)
    while True:
        between = coarsen(graph, groups).toarray()
        links = np.tril(between / np.sqrt(np.outer(between.sum(1), between.sum(1))) + _ANY_LINK, -1)
        # Where much of a class is labelled, a group without any of its labels is less likely to be a part of it.
        links[:, :classes] *= 1 - _LABELS_DOUBT * labelled / np.bincount(groups)[:classes]
        links[:classes] = 0
        source, target = np.unravel_index(links.argmax(), links.shape)
        yield Merge(groups, float(links[source, target]))
        if not links.any():
            return
        groups = np.unique(np.where(groups == source, target, groups), return_inverse=True)[1]


def coarsen(graph: Graph, groups: np.ndarray) -> Graph:
    """The graph with one node for each group."""
    members = Graph((np.ones(len(groups)), (np.arange(len(groups)), groups)))
    return Graph(members.T @ graph @ members)


def _optimise(graph: Graph, anchors: int, resolution: float, rng: np.random.Generator) -> np.ndarray:
    """Move nodes, do the same with their communities as nodes, then move the nodes once more."""
    groups = _move_nodes(graph, np.arange(graph.shape[0]), anchors, resolution, rng)
    if groups.max() + 1 == len(groups):
        return groups
    groups = _optimise(coarsen(graph, groups), anchors, resolution, rng)[groups]
    return _move_nodes(graph, groups, anchors, resolution, rng)


def _move_nodes(
    graph: Graph, start: np.ndarray, anchors: int, resolution: float, rng: np.random.Generator
) -> np.ndarray:
    """Give each node its best neighbouring community, until none moves. The first `anchors` nodes stay put."""
    degrees = graph.sum(1)
    chance = resolution / (degrees.sum() or 1)
    groups, volumes = start.tolist(), np.bincount(start, degrees).tolist()
    waiting, is_waiting = deque((anchors + rng.permutation(len(groups) - anchors)).tolist()), [True] * len(groups)
    while waiting:
        node = waiting.popleft()
        edges = slice(graph.indptr[node], graph.indptr[node + 1])
        neighbours, own, degree = graph.indices[edges].tolist(), groups[node], float(degrees[node])
        links: dict[int, float] = defaultdict(float, {own: 1e-9})  # A tie keeps it where it is.
        for neighbour, weight in zip(neighbours, graph.data[edges].tolist(), strict=True):
            if neighbour != node:
                links[groups[neighbour]] += weight
        volumes[own] -= degree
        _, best = max((link - chance * degree * volumes[group], group) for group, link in links.items())
        volumes[best] += degree
        groups[node], is_waiting[node] = best, False
        for neighbour in neighbours if best != own else ():
            if not is_waiting[neighbour] and groups[neighbour] != best:
                waiting.append(neighbour)
                is_waiting[neighbour] = True
    return np.unique(groups, return_inverse=True)[1]
