"""How well features keep classes together, judged by labelled rows alone."""

import numpy as np
import torch
from torch import Tensor

_MOST_PROBES, _CHUNK = 2000, 256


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
