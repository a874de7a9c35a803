"""How well features keep classes together, and two groups apart."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

_MOST_PROBES, _CHUNK = 2000, 256
# The two halves of one Gaussian lie 2.7 apart.
_LEAST_SEPARATION = 3.3
# They also share that class's direction. Two noisy classes overlap as much, but their centres do not.
_LEAST_COSINE = 0.6
# The density is taken at so many points from one group to the other, in a Gaussian window of so many steps.
_POINTS, _WINDOW = 21, 2.5


def mean_average_precision(units: Tensor, labels: np.ndarray) -> float:
    """For rows with a label from 0: how early the others with that label come, when all rows are ranked by cosine.

    Unlabelled rows of the same class count as misses, so it is a figure to compare, and no accuracy.
    """
    own, has_kin = torch.from_numpy(labels), np.bincount(labels + 1)[labels + 1] > 1
    probes = np.random.default_rng(0).permutation(np.flatnonzero((labels >= 0) & has_kin))[:_MOST_PROBES]
    if not len(probes):
        return 0.0
    precisions = []
    for rows in torch.from_numpy(probes).split(_CHUNK):
        order = (units[rows] @ units.T).scatter_(1, rows[:, None], 2).argsort(1, descending=True)[:, 1:]
        is_kin = own[order] == own[rows, None]
        precisions.append((is_kin * is_kin.cumsum(1) / torch.arange(1, len(units))).sum(1) / is_kin.sum(1))
    return float(torch.cat(precisions).mean())


def are_halves(first: Tensor, second: Tensor) -> bool:
    """Whether two groups of unit rows lie like the two halves of one class."""
    cosine = float(cosine_similarity(first.mean(0), second.mean(0), dim=0))
    return cosine > _LEAST_COSINE and _separation(first, second) < _LEAST_SEPARATION


def _separation(first: Tensor, second: Tensor) -> float:
    """The distance between two groups' means, in standard deviations along the line that joins them."""
    axis = first.mean(0) - second.mean(0)
    variances = [float((rows @ axis).var(correction=0)) for rows in (first, second)]
    # Any two samples' means differ by this much, which in many dimensions is a lot.
    by_chance = sum(float(rows.var(0, correction=0).sum()) / max(1, len(rows) - 1) for rows in (first, second))
    return (float(axis @ axis) - by_chance) / (np.mean(variances) ** 0.5 + 1e-12)


def dip(first: Tensor, second: Tensor) -> float:
    """On the line between two groups, the lowest density over the lower of the peaks beside it. 1 is no dip at all."""
    axis, places = first.mean(0) - second.mean(0), []
    for rows, side in (first, 1), (second, -1):
        # Each row has drawn the line towards itself. In many dimensions, that alone would open a gap.
        own_pull = ((rows - rows.mean(0)) * rows).sum(1) / max(1, len(rows) - 1)
        places.append((rows @ axis - side * own_pull).numpy())
    line, step = np.linspace(np.median(places[0]), np.median(places[1]), _POINTS, retstep=True)
    offsets = (np.concatenate(places)[:, None] - line) / (_WINDOW * abs(step) + 1e-12)
    density = np.exp(-0.5 * offsets**2).sum(0) + 1e-12
    peaks = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    return float((density / peaks).min())
