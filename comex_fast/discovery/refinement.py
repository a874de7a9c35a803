"""Moves unlabelled rows to their nearest centre, as in k-means. Centres average away noise that a graph follows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery.communities import FREE
from comex_fast.discovery.groups import group_sums, renumbered

_CHUNK = 2048


class Fit(NamedTuple):
    """For each row."""

    own: np.ndarray
    """Its cosine with the centre of the other rows of its group."""
    rival: np.ndarray
    """The other group with the nearest centre."""
    rival_cosine: np.ndarray


def fit_of(units: Tensor, groups: np.ndarray) -> Fit:
    totals, parts = group_sums(units, groups), []
    lengths = totals.norm(dim=1).clamp_min(1e-6)
    for rows, own in zip(units.split(_CHUNK), torch.tensor(groups)[:, None].split(_CHUNK), strict=True):
        products = rows @ totals.T
        product = products.gather(1, own)
        without_itself = (product - 1) / (lengths[own] ** 2 - 2 * product + 1).clamp_min(1e-4).sqrt()
        cosine, rival = products.div_(lengths).scatter_(1, own, -1).max(1)
        parts.append((without_itself[:, 0].clamp(-1, 1), rival, cosine))
    return Fit(*(torch.cat(each).numpy() for each in zip(*parts, strict=True)))


def refined(
    units: Tensor, given: np.ndarray, groups: np.ndarray, label_weight: float, rounds: int, fewest: int
) -> np.ndarray:
    """After at most so many rounds. It stops before one that would leave under `fewest` groups.

    A labelled row counts for `label_weight` more, or its class would drift into a large new class beside it.
    """
    anchors = label_weight * group_sums(units[given != FREE], given[given != FREE])
    for _ in range(rounds):
        totals = group_sums(units, groups)
        totals[: len(anchors)] += anchors
        moved = renumbered(np.where(given == FREE, _nearest(units, totals), groups))
        if (moved == groups).all() or moved.max() + 1 < fewest:
            break
        groups = moved
    return groups


def without(units: Tensor, groups: np.ndarray, gone: list[int]) -> np.ndarray:
    """The rows of the groups that are `gone` go to the nearest of the others."""
    kept, is_moved = np.setdiff1d(groups, gone), np.isin(groups, gone)
    moved = groups.copy()
    totals = group_sums(units, groups)[torch.from_numpy(kept)]
    moved[is_moved] = kept[_nearest(units[torch.from_numpy(is_moved)], totals)]
    return renumbered(moved)


def _nearest(units: Tensor, totals: Tensor) -> np.ndarray:
    centres = normalize(totals, dim=-1)
    return np.concatenate([(rows @ centres.T).numpy().argmax(1) for rows in units.split(_CHUNK)])
