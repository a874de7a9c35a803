"""Equal clusters of the whole novel set, in a space that the base classes have taught what to ignore."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from comex_fast.discovery.neighbours import graph_neighbours
from comex_fast.discovery.whitening import within_class_whitening
from comex_kernels import sinkhorn

_SHRINKAGE = 0.1
_AXES = 128
_NEIGHBOURS = 15
# A softer plan lets the centres of kindred classes fall together. With fewer iterations Sinkhorn does not converge, and
# the clusters swing from round to round.
_EPSILON, _ITERATIONS = 0.02, 30
_ROUNDS = 30


def without_nuisance(base: Tensor, labels: Tensor, novel: Tensor) -> Tensor:
    """The novel rows [Nn, D] as unit rows [Nn, axes]. What varies within a base class is nuisance in a new one too."""
    whitened = (novel - novel.mean(0)) @ within_class_whitening(base, labels, _SHRINKAGE)
    axes = torch.linalg.eigh(whitened.T @ whitened).eigenvectors
    return normalize(whitened @ axes[:, -_AXES:], dim=-1)


def smoothed(units: Tensor, classes: int) -> Tensor:
    """Each row averaged with its nearest rows, which keeps what they share."""
    neighbours = graph_neighbours(units, _NEIGHBOURS, classes).to(units.device)
    return normalize(embedding_bag(neighbours, units), dim=-1)


def balanced_cosines(units: Tensor, count: int, start: Tensor | None, seed: int, starts: int = 3) -> Tensor:
    """Each row's cosine with each centre [N, count], by spherical k-means whose assignments are Sinkhorn's.

    It goes on from the assignments `start` [N, count], or else takes the best of several random `starts`.
    """
    if start is not None:
        return _settled(units, normalize(start.T @ units, dim=-1))
    generator = torch.Generator().manual_seed(seed)
    draws = (torch.randperm(max(len(units), count), generator=generator)[:count] for _ in range(starts))
    return max((_settled(units, units[rows % len(units)]) for rows in draws), key=_fit)


def _settled(units: Tensor, centres: Tensor) -> Tensor:
    for _ in range(_ROUNDS):
        centres = normalize(sinkhorn(units @ centres.T, _EPSILON, _ITERATIONS).T @ units, dim=-1)
    return units @ centres.T


def _fit(cosines: Tensor) -> float:
    return float((sinkhorn(cosines, _EPSILON, _ITERATIONS) * cosines).sum())
