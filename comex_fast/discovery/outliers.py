"""Clutter: the rows of a pile that belong to no class."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery.communities import FREE

_CHUNK = 1024
_NEAREST = 10
_CLEARLY_STRAY = 0.06
# Every class has odd members, so the likely strays go only in a cluttered pile, where this share is below the middle.
_CLUTTERED_SHARE, _MIDDLE, _LIKELY_STRAY = 0.04, 0.15, 0.21


def find_outliers(
    features: Tensor, neighbours: np.ndarray, own_cosines: np.ndarray, groups: np.ndarray, given: np.ndarray
) -> np.ndarray:
    """A mask of the unlabelled rows that are far from their neighbours and their centre, in a group that is loose."""
    nearness = _relative(_nearness(features, neighbours), groups)
    fit = _relative(own_cosines, groups)
    belonging, is_free = nearness**2 * fit * _medians(fit, groups)[groups], given == FREE
    is_cluttered = (belonging[is_free] < _MIDDLE).sum() > _CLUTTERED_SHARE * is_free.sum()
    return is_free & (belonging < (_LIKELY_STRAY if is_cluttered else _CLEARLY_STRAY))


def _nearness(features: Tensor, neighbours: np.ndarray) -> np.ndarray:
    """The mean cosine with the nearest neighbours, in the encoder's own space, where clutter stands out most."""
    units, count = normalize(features, dim=-1), min(_NEAREST, neighbours.shape[1])
    chunks = zip(units.split(_CHUNK), torch.from_numpy(neighbours).split(_CHUNK), strict=True)
    return torch.cat(
        [(units[near] @ own[..., None])[..., 0].topk(count).values.mean(1) for own, near in chunks]
    ).numpy()


def _relative(cosines: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """As shares of the usual group's. Each group counts once, so that one large class does not set the standard."""
    usual = np.median(_medians(cosines, groups))
    return (cosines / usual).clip(0.01, 1.2) if usual > 0 else np.ones_like(cosines)


def _medians(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.asarray(ndimage.median(values, groups, np.arange(groups.max() + 1)))
