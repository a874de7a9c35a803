"""Clutter: the rows of a pile that belong to no class."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from comex_fast.discovery.communities import FREE


def find_outliers(
    features: Tensor, neighbours: np.ndarray, cosines: np.ndarray, groups: np.ndarray, given: np.ndarray, stray: float
) -> np.ndarray:
    """A mask of the unlabelled rows that are far from their neighbours and their centre, in a group that is loose.

    Every class has odd members. So the limit reaches `stray` only if much of the pile lies below that.
    """
    nearness, fit = _relative(_nearness(features, neighbours), groups), _relative(cosines, groups)
    belonging, is_free = nearness**2 * fit * _medians(fit, groups)[groups], given == FREE
    share = (is_free & (belonging < stray)).sum() / max(1, is_free.sum())
    return is_free & (belonging < stray * min(1, 2 * share / stray) ** 2)


def _nearness(features: Tensor, neighbours: np.ndarray) -> np.ndarray:
    """The mean cosine with the neighbours, in the encoder's own space, where clutter stands out most."""
    units = normalize(features, dim=-1)
    return (units * embedding_bag(torch.from_numpy(neighbours), units)).sum(1).numpy()


def _relative(cosines: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """As shares of the usual group's. Each group counts once, so that one large class does not set the standard."""
    usual = np.median(_medians(cosines, groups))
    return (cosines / usual).clip(0.01, 1.2) if usual > 0 else np.ones_like(cosines)


def _medians(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.asarray(ndimage.median(values, groups, np.arange(groups.max() + 1)))
