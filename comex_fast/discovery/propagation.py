"""Label propagation from a few answered rows to the rest. docs/review.md says what a user sees of it.

Each answer spreads over the neighbour graph (Zhou et al. 2004). The groups that the rows began in act as a prior, so
without answers nothing changes.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import diags_array
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery.communities import FREE, Graph
from comex_fast.discovery.groups import group_sums
from comex_fast.discovery.matching import count_pairs
from comex_fast.discovery.neighbours import nearest_others

_NEIGHBOURS, _CANDIDATES = 8, 20
_ACROSS_GROUPS = 0.2
_DECAY, _STEPS = 0.85, 20
# Every label that was answered in a group reaches all of its rows at least this much.
_LEAST_REACH = 2e-3
_CENTRE_WEIGHT = 8.0
# A label takes a row from a group that is not open to it only if it reaches that row this much more than the others.
_TO_LEAVE = 0.05
_HALF_SURE = 0.05
Nearest = tuple[np.ndarray, np.ndarray]


class Propagated(NamedTuple):
    labels: np.ndarray
    """[N]: each row's label."""
    doubts: np.ndarray
    """[N] from 0 to 1: how little the answers support that label. It is 0 for an answered row."""


class Spreader:
    """The neighbour graph, from the `nearest_rows` and each row's group. Edges between two groups are weakened."""

    def __init__(self, nearest: Nearest, groups: np.ndarray) -> None:
        self.graph = _graph(nearest, groups)
        self._reaches: dict[bytes, np.ndarray] = {}

    def spread(self, amounts: np.ndarray) -> np.ndarray:
        """[N] or [N, kinds]: what each row gets when all pass their amounts to their neighbours, again and again."""
        reached = amounts = amounts.astype(np.float32)
        for _ in range(_STEPS):
            reached = amounts + _DECAY * (self.graph @ reached)
        return reached

    def reach(self, sources: list[np.ndarray]) -> np.ndarray:
        """[N, sources]: what spreads from each set of rows. An answer changes one, so the others' reach is kept."""
        reaches = dict(self._reaches)
        if new := [rows for rows in sources if rows.tobytes() not in reaches]:
            amounts = np.stack([np.bincount(rows, minlength=self.graph.shape[0]) for rows in new], 1)
            reaches |= {rows.tobytes(): own for rows, own in zip(new, self.spread(amounts).T.copy(), strict=True)}
        self._reaches = kept = {rows.tobytes(): reaches[rows.tobytes()] for rows in sources}
        return np.stack(list(kept.values()), 1)


class Propagation:
    """For unit rows [N, D], each row's first group from 0, and its known label or FREE."""

    def __init__(self, units: Tensor, spreader: Spreader, groups: np.ndarray, known: np.ndarray) -> None:
        self.units, self.spreader, self.groups, self.known = units, spreader, groups, known
        centres = normalize(group_sums(units, groups), dim=-1)
        self.typicality = (units * centres[groups]).sum(1).numpy()

    def propagate(self, group_labels: np.ndarray, answers: np.ndarray) -> Propagated:
        """From each group's label [G], and each row's answered label or FREE [N]."""
        fixed, groups = np.where(answers == FREE, self.known, answers), self.groups
        is_fixed, rows = fixed != FREE, np.arange(len(groups))
        start = group_labels[groups]
        if not is_fixed.any():
            return Propagated(start, np.ones(len(rows)))
        taught, columns = np.unique(fixed[is_fixed], return_inverse=True)
        votes = count_pairs(groups[is_fixed], columns, (len(group_labels), len(taught)))
        reach = self.spreader.reach([np.flatnonzero(fixed == label) for label in taught])
        is_own = taught == group_labels[:, None]
        has_own = (is_own & (votes > 0)).any(1)

        # A label's reach is divided among its answers, or a class with many labelled rows would flood its neighbours.
        is_inside = (votes > 0)[groups]
        scores = np.where(is_inside, reach / votes.sum(0) + _LEAST_REACH, 0.5 * reach / votes.sum(0)).astype(np.float32)
        allowed = self._allowed(reach, taught, answers, votes, has_own) | (is_own & has_own[:, None])[groups]

        def best(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            column = np.where(allowed, scores, -1).argmax(1)
            return np.where(is_fixed, fixed, np.where(allowed.any(1), taught[column], start)), column

        centres = normalize(group_sums(self.units, best(scores)[0]), dim=-1)
        cosines = (self.units @ centres[taught].T).numpy()
        scores *= np.exp(_CENTRE_WEIGHT * (cosines - 1))
        labels, column = best(scores)
        # Without answers of its own a group has no score, so a rival must also have the nearer centre.
        is_misled = ~has_own[groups] & ~is_fixed & (cosines[rows, column] < self.typicality)
        labels = np.where(is_misled, start, labels)

        support = np.where(taught[column] == labels, reach[rows, column], 0)
        sureness = support / (support + _HALF_SURE) * scores[rows, column] / (scores.sum(1) + 1e-30)
        return Propagated(labels, np.where(is_fixed, 0, 1 - sureness))

    def _allowed(
        self, reach: np.ndarray, taught: np.ndarray, answers: np.ndarray, votes: np.ndarray, is_open: np.ndarray
    ) -> np.ndarray:
        """[N, taught]: the answered labels that each row may move to. `is_open` groups have answers to compare."""
        groups, sizes = self.groups, np.bincount(self.groups, minlength=len(votes)).clip(1)
        is_known = np.bincount(groups, self.known != FREE, len(votes)) > 0
        usual = group_sums(torch.from_numpy(reach), groups).numpy() / sizes[: groups.max() + 1, None]
        is_reached = (reach > usual[groups] + _TO_LEAVE) & np.isin(taught, answers)
        return is_reached | ((votes > 0) & (is_open & ~is_known)[:, None])[groups]


def nearest_rows(units: Tensor) -> Nearest:
    """Each row's cosines with its nearest others, and their numbers. A hub, which is near many, counts as farther."""
    cosines, neighbours = (part.numpy() for part in nearest_others(units, _CANDIDATES))
    crowding = cosines[:, :10].mean(1)
    cosines = cosines - 0.5 * (crowding - crowding.mean())[neighbours]
    order = np.argsort(-cosines, 1, kind="stable")[:, :_NEIGHBOURS]
    return np.take_along_axis(cosines, order, 1).clip(0.01), np.take_along_axis(neighbours, order, 1)


def _graph(nearest: Nearest, groups: np.ndarray) -> Graph:
    """The symmetrically normalised neighbour graph."""
    cosines, neighbours = nearest
    rows, count = neighbours.shape
    weights = (cosines / cosines[:, :1]) ** 4 / np.arange(1, count + 1) ** 0.5
    weights *= np.where(groups[neighbours] == groups[:, None], 1, _ACROSS_GROUPS)
    edges = Graph((weights.ravel(), neighbours.ravel(), np.arange(rows + 1) * count), (rows, rows))
    edges = edges + edges.T
    scale = diags_array(edges.sum(1) ** -0.5)
    return Graph(scale @ edges @ scale).astype(np.float32)
