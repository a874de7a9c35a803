"""Communities of a weighted graph by modularity (Louvain; Blondel et al. 2008), where some nodes' classes are given.

Modularity counts the weight inside communities beyond what chance would put there. So it neither fixes the number of
communities nor evens out their sizes. Here chance joins two nodes by the product of their masses. For modularity at
resolution r, a node's mass is its degree times the root of r over all degrees. Larger masses give smaller communities.
"""

import numpy as np
from scipy.sparse import csr_array as Graph
from scipy.sparse import diags_array

FREE = -1
_BATCHES, _MOST_SWEEPS = 32, 100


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
    """Give each node its best neighbouring community, until none moves. The first `anchors` nodes stay put.

    The nodes move in random batches. Few neighbours share one, so that is nearly as if they moved one at a time.
    """
    groups, volumes = start.copy(), np.bincount(start, masses)
    graph, is_waiting = Graph(graph - diags_array(graph.diagonal())), np.ones(len(start), bool)
    for _ in range(_MOST_SWEEPS):
        if not len(waiting := anchors + rng.permutation(np.flatnonzero(is_waiting[anchors:]))):
            break
        for nodes in np.array_split(waiting, min(len(waiting), _BATCHES)):
            edges, own, is_waiting[nodes] = graph[nodes], groups[nodes], False
            best = _best_communities(edges, groups, own, masses[nodes], volumes)
            np.add.at(volumes, own, -masses[nodes])
            np.add.at(volumes, best, masses[nodes])
            groups[nodes] = best
            of_movers = np.repeat(best != own, np.diff(edges.indptr))
            is_apart = groups[edges.indices] != np.repeat(best, np.diff(edges.indptr))
            is_waiting[edges.indices[of_movers & is_apart]] = True
    return np.unique(groups, return_inverse=True)[1]


def _best_communities(
    edges: Graph, groups: np.ndarray, own: np.ndarray, masses: np.ndarray, volumes: np.ndarray
) -> np.ndarray:
    """For n nodes with these `edges` [n, N], their `own` communities and their `masses`."""
    nodes = np.arange(len(own))
    pairs = np.append(np.repeat(nodes, np.diff(edges.indptr)), nodes) * len(volumes) + np.append(
        groups[edges.indices], own
    )
    pairs, places = np.unique(pairs, return_inverse=True)
    links = np.bincount(places, np.append(edges.data, np.full(len(own), 1e-9)))  # A tie keeps a node where it is.
    rows, offered = np.divmod(pairs, len(volumes))
    gains = links - masses[rows] * (volumes[offered] - masses[rows] * (offered == own[rows]))
    is_best = gains == np.maximum.reduceat(gains, rows.searchsorted(nodes))[rows]
    return offered[is_best][rows[is_best].searchsorted(nodes)]
