"""The space in which classes are sought. It damps what varies within a class, such as pose and background.

Near neighbours mostly share a class, so their differences show that variation without labels. The labelled classes
alone would not do: a few images fit their own scatter so closely that they part from the rest of their class.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery.communities import FREE
from comex_fast.discovery.groups import group_sums
from comex_fast.discovery.neighbours import nearest_others

# The review fits this space whenever it opens a run, so other constants would change the labels of stored runs.
_PROBES = 5000
_PROBE_NEIGHBOURS = 5
_LABELS_SHARE = 0.15
# The share of a scatter that is replaced by a sphere. Few images for each dimension need more.
_LEAST_SHRINKAGE = 0.1
_LABELS_SHRINKAGE = 0.35


class Space(NamedTuple):
    origin: Tensor
    matrix: Tensor

    @classmethod
    def fit(cls, features: Tensor, given: np.ndarray, rng: np.random.Generator) -> Self:
        """features [N, D], and each row's class or FREE"""
        units, is_labelled = normalize(features, dim=-1), torch.from_numpy(given != FREE)
        labelled, labels = units[is_labelled], given[given != FREE]
        centres = group_sums(labelled, labels) / torch.tensor(np.bincount(labels))[:, None]
        # At the plain mean, a class that makes up most of the rows would have no direction.
        origin = (units.mean(0) + centres.mean(0)) / 2 if len(centres) > 1 else units.mean(0) / 2
        of_labels = _scatter(labelled - centres[labels])

        rough = cls(origin, _whitening(of_labels, _LABELS_SHRINKAGE))
        probes = torch.tensor(rng.permutation(len(units))[:_PROBES])
        _, neighbours = nearest_others(rough.place(features), _PROBE_NEIGHBOURS, probes)
        of_neighbours = _scatter((units[probes, None] - units[neighbours]).flatten(0, 1))
        shrinkage = max(_LEAST_SHRINKAGE, min(0.9, 0.3 * units.shape[1] / len(probes)))
        return cls(origin, _whitening(torch.lerp(of_neighbours, of_labels, _LABELS_SHARE), shrinkage))

    def place(self, features: Tensor) -> Tensor:
        """The encoder's features [N, D] -> unit rows [N, D]"""
        return normalize((normalize(features, dim=-1) - self.origin) @ self.matrix, dim=-1)


def _scatter(deviations: Tensor) -> Tensor:
    """[D, D] in float64, scaled to a mean variance of 1. Without any deviation it is a sphere."""
    scatter = (deviations.T @ deviations).double()
    level = scatter.diagonal().mean()
    return scatter / level if level > 1e-10 else torch.eye(len(scatter), dtype=torch.float64)


def _whitening(scatter: Tensor, shrinkage: float) -> Tensor:
    variances, axes = torch.linalg.eigh(scatter)
    return (axes * ((1 - shrinkage) * variances + shrinkage).rsqrt()).float()
