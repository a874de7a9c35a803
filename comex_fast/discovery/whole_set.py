"""Clusters of the whole novel set, in a space that the base classes have taught what to ignore."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from sklearn.cluster import AgglomerativeClustering
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, one_hot, pad

from comex_fast.discovery.matching import best_pairs
from comex_fast.discovery.neighbours import graph_degree, nearest_there
from comex_fast.discovery.whitening import shrunk_axes, within_class_whitening

_SHRINKAGE = 0.1
_AXES_PER_CLASS, _FEWEST_AXES, _MOST_AXES = 8, 128, 512
_NEIGHBOURS, _HUB_DISCOUNT = 20, 0.75
# A softer plan lets the centres of kindred classes fall together.
_EPSILON, _ITERATIONS_IN_A_ROUND = 0.02, 6
FIRST_ROUNDS, LATER_ROUNDS = 30, 12
# Votes are raised to this power. At 1 they would blur into one another, and at a high one the borders would not move.
_SHARPENING, _VOTES, _ITERATIONS_IN_A_VOTE, _LEAST_VOTE = 1.4, 60, 4, 1e-6
# Clusters that the encoder has just learnt have about this much more merit than equally good ones.
_HEAD_START = 0.002
# Scales never differ by more than the cells do, so with this floor nothing leaves float32's range.
_LEAST_LOGIT = -50


class Balance(NamedTuple):
    """How far the clusters' sizes are evened out, from 0 for not at all to 1 for equal ones."""

    in_kmeans: float
    in_votes: float


EQUAL = Balance(1.0, 1.0)
# Without any, the votes would let the large clusters swallow the rest.
UNEQUAL = Balance(0.0, 0.3)


def axes_for(classes: int) -> int:
    """Weak axes tell many kindred classes apart. With few classes, they only blur the neighbours."""
    return min(max(_FEWEST_AXES, _AXES_PER_CLASS * classes), _MOST_AXES)


def without_nuisance(base: Tensor, labels: Tensor, novel: Tensor, classes: int = 0) -> Tensor:
    """The novel rows [Nn, D] as unit rows [Nn, axes]. What varies within a base class is nuisance in a new one too."""
    centred, whitening = novel - novel.mean(0), within_class_whitening(base, labels, _SHRINKAGE)
    _, axes = shrunk_axes(whitening @ (centred.T @ centred) @ whitening, _SHRINKAGE)
    return normalize(centred @ (whitening @ axes[:, -axes_for(classes) :]), dim=-1)


def neighbours_of(units: Tensor, classes: int) -> Tensor:
    """[N, neighbours]: the nearest rows, once each row's cosines are discounted by those with its own nearest rows.

    A bland picture is near to many others, of any class, and would have a say in all of them. The discount is that of
    CSLS (Conneau et al. 2018).
    """
    count = graph_degree(len(units), _NEIGHBOURS, classes)
    crowding = nearest_there(units, count)[0].mean(1, keepdim=True)
    discounted = torch.cat([units, -_HUB_DISCOUNT * crowding], 1)
    return nearest_there(discounted, count, pad(units, (0, 1), value=1))[1]


def assigned(logits: Tensor, balance: float, iterations: int, scales: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Rows [N, K] that sum to 1, and the columns' scales [K], from which the next call can go on.

    It is Sinkhorn's iteration with the scales raised to the power `balance`, as in unbalanced transport.
    """
    matrix = (logits - logits.amax(1, keepdim=True)).clamp_(min=_LEAST_LOGIT)
    # `exp2` is three times as fast on AMD's processors, but on a card torch must first compile it.
    matrix = matrix.mul_(np.log2(np.e)).exp2_() if matrix.is_cpu else matrix.exp_()
    scales = matrix.new_ones(matrix.shape[1]) if scales is None else scales
    for _ in range(iterations if balance else 0):
        sums = (matrix @ scales).reciprocal_() @ matrix
        scales = (sums.min() / sums) ** balance
    return matrix.mul_(scales).div_(matrix.sum(1, keepdim=True)), scales


class Clusterer:
    """For unit rows [N, D] of so many classes. Assignments are [N, K], with rows that sum to 1."""

    def __init__(self, units: Tensor, classes: int, seed: int, replayed: Callable = lambda work: work) -> None:
        """`replayed` may turn a function into one that is faster to repeat, and that writes over its last results."""
        self.classes, self.generator = classes, torch.Generator().manual_seed(seed)
        self._vote, self._move_centres = replayed(_vote), replayed(_move_centres)
        self.neighbours = neighbours_of(units, classes)
        self.units = normalize(embedding_bag(self.neighbours, units), dim=-1)
        """Each row averaged with its nearest rows, which keeps what they share."""
        rows = torch.arange(len(units), device=units.device).repeat_interleave(self.neighbours.shape[1])
        askers, voters = torch.cat([rows, self.neighbours.flatten()]), torch.cat([self.neighbours.flatten(), rows])
        askers, order = askers.sort(stable=True)
        self._voters, self._offsets = (
            voters[order],
            torch.searchsorted(askers, rows[:: self.neighbours.shape[1]].clone()),
        )

    def cosines(self, count: int, balance: Balance, start: Tensor | None, starts: int) -> Tensor:
        """Each row's cosine with each centre [N, count], by spherical k-means.

        Several random `starts` compete with going on from any assignments `start`, whose numbers stay.
        """
        draws = (torch.randperm(max(len(self.units), count), generator=self.generator)[:count] for _ in range(starts))
        firsts = (self.units[rows.to(self.units.device, non_blocking=True) % len(self.units)] for rows in draws)
        tried = [self._settled(centres, balance, FIRST_ROUNDS) for centres in firsts]
        if start is not None:
            tried.append(self._settled(normalize(start.T @ self.units, dim=-1), balance, LATER_ROUNDS))
        best = int(torch.stack([fit for _, fit in tried]).argmax()) if len(tried) > 1 else 0
        return _numbered_after(tried[best][0], start if best < starts else None)

    def joined(self, over_clusters: Tensor, earlier: Tensor | None) -> Tensor:
        """Assignments to the classes, from joining the over-clusters that are most linked, by average linkage.

        Unlike k-means, that has no liking for equal sizes. The clusters are numbered after any `earlier` ones.
        """
        parts = over_clusters.argmax(1).unique(return_inverse=True)[1]
        if (count := int(parts.max()) + 1) > self.classes:
            pairs = (parts[:, None] * count + parts[self.neighbours]).flatten()
            links = pairs.bincount(minlength=count**2).view(count, count).cpu().numpy()
            links = (links + links.T) / np.outer(*[links.sum(0) + links.sum(1)] * 2)
            linkage = AgglomerativeClustering(self.classes, metric="precomputed", linkage="average")
            parts = parts.new_tensor(linkage.fit_predict(1 - links / links.max()))[parts]
        return _numbered_after(one_hot(parts, self.classes).float(), earlier)

    def best_voted(self, starts: list[Tensor], balance: Balance, learnt: Tensor | None = None) -> Tensor:
        """The votes' result from the best of these starts. k-means can lose good clusters, so others compete.

        So do any that the encoder has `learnt`, but they must win clearly, or their mistakes would stay for good.
        """
        outcomes = [self.voted(start, balance) for start in [*starts, learnt] if start is not None]
        merits = torch.stack([self._merit(outcome) for outcome in outcomes]).tolist()
        merits[-1][1] -= _HEAD_START * (learnt is not None)
        return outcomes[merits.index(max(merits))]

    def voted(self, assignments: Tensor, balance: Balance) -> Tensor:
        """After rounds in which each row takes its neighbours' votes.

        k-means draws a flat border halfway between two centres. Votes move it to where few neighbours lie across it.
        """
        scales = assignments.new_ones(assignments.shape[1])
        for _ in range(_VOTES):
            assignments, scales = self._vote(self._voters, self._offsets, assignments, scales, balance.in_votes)
        return assignments.clone()

    def _settled(self, centres: Tensor, balance: Balance, rounds: int) -> tuple[Tensor, Tensor]:
        """The cosines, and how well they fit."""
        scales = centres.new_ones(len(centres))
        for _ in range(rounds):
            centres, scales, plan = self._move_centres(self.units, centres, scales, balance.in_kmeans)
        cosines = self.units @ centres.T
        return cosines, (plan * cosines).sum()

    def _merit(self, assignments: Tensor) -> Tensor:
        """The clusters in use, and then how much more often neighbours share one than chance has it (Cohen's kappa).

        Modularity would rather cut a large class in two than keep two small ones apart.
        """
        clusters = assignments.argmax(1)
        shares = one_hot(clusters, assignments.shape[1]).sum(0) / len(clusters)
        agreement, chance = (clusters[self.neighbours] == clusters[:, None]).float().mean(), shares @ shares
        return torch.stack([(shares > 0).sum(), (agreement - chance) / (1 - chance).clamp(min=1e-9)])


def _numbered_after(scores: Tensor, earlier: Tensor | None) -> Tensor:
    """Scores [N, K], with their columns in the order of any `earlier` assignments'."""
    if earlier is None:
        return scores
    shared = earlier.T @ one_hot(scores.argmax(1), scores.shape[1]).float()
    return scores[:, best_pairs(shared.cpu().numpy())[1]]


def _vote(
    voters: Tensor, offsets: Tensor, assignments: Tensor, scales: Tensor, balance: float
) -> tuple[Tensor, Tensor]:
    votes = embedding_bag(voters, assignments, offsets) + _LEAST_VOTE
    return assigned(_SHARPENING * votes.log(), balance, _ITERATIONS_IN_A_VOTE, scales)


def _move_centres(units: Tensor, centres: Tensor, scales: Tensor, balance: float) -> tuple[Tensor, Tensor, Tensor]:
    plan, scales = assigned(units @ (centres.T / _EPSILON), balance, _ITERATIONS_IN_A_ROUND, scales)
    return normalize(plan.T @ units, dim=-1), scales, plan
