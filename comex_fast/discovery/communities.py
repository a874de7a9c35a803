"""Communities of a weighted graph by modularity (Louvain; Blondel et al. 2008), where some nodes' classes are given.

Modularity counts the weight inside communities beyond what chance would put there. So it neither fixes the number of
communities nor evens out their sizes. Here chance joins two nodes by the product of their masses. For modularity at
resolution r, a node's mass is its degree times the root of r over all degrees. Larger masses give smaller communities.
"""

from collections import defaultdict, deque

import numpy as np
from scipy.sparse import csr_array as Graph

FREE = -1


def communities(graph: Graph, given: np.ndarray, masses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each node's community. Nodes `given` class c stay in community c, and the others' numbers follow those."""
    classes, is_free = int(given.max(initial=FREE)) + 1, given == FREE
    nodes = np.where(is_free, classes + is_free.cumsum() - 1, given)
    return _optimise(coarsen(graph, nodes), classes, np.bincount(nodes, masses), rng)[nodes]


def coarsen(graph: Graph, groups: np.ndarray) -> Graph:
    """The graph with one node for each group."""
    members = Graph((np.ones(len(groups)), (np.arange(len(groups)), groups)))
    return Graph(members.T @ graph @ members)


def _optimise(graph: Graph, anchors: int, masses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move nodes, do the same with their communities as nodes, then move the nodes once more."""
    groups = _move_nodes(graph, np.arange(graph.shape[0]), anchors, masses, rng)
    if groups.max() + 1 == len(groups):
        return groups
    groups = _optimise(coarsen(graph, groups), anchors, np.bincount(groups, masses), rng)[groups]
    return _move_nodes(graph, groups, anchors, masses, rng)


def _move_nodes(
    graph: Graph, start: np.ndarray, anchors: int, masses: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Give each node its best neighbouring community, until none moves. The first `anchors` nodes stay put."""
    groups, volumes = start.tolist(), np.bincount(start, masses).tolist()
    waiting, is_waiting = deque((anchors + rng.permutation(len(groups) - anchors)).tolist()), [True] * len(groups)
    while waiting:
        node = waiting.popleft()
        edges = slice(graph.indptr[node], graph.indptr[node + 1])
        neighbours, own, mass = graph.indices[edges].tolist(), groups[node], float(masses[node])
        links: dict[int, float] = defaultdict(float, {own: 1e-9})  # A tie keeps it where it is.
        for neighbour, weight in zip(neighbours, graph.data[edges].tolist(), strict=True):
            if neighbour != node:
                links[groups[neighbour]] += weight
        volumes[own] -= mass
        _, best = max((link - mass * volumes[group], group) for group, link in links.items())
        volumes[best] += mass
        groups[node], is_waiting[node] = best, False
        for neighbour in neighbours if best != own else ():
            if not is_waiting[neighbour] and groups[neighbour] != best:
                waiting.append(neighbour)
                is_waiting[neighbour] = True
    return np.unique(groups, return_inverse=True)[1]
