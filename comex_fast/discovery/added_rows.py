"""Gives later rows a place among groups that must stay as they are."""

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.discovery.communities import FREE
from comex_fast.discovery.groups import group_sums, renumbered
from comex_fast.discovery.search import NO_CLASS, search

_MOST_SHOWN = 20
_NEW_SHARE = 2 / 3


def place_added_rows(features: Tensor, groups: np.ndarray, is_new: np.ndarray, first_free: int) -> np.ndarray:
    """`groups` [N] with each new row in an old group, in a new one from `first_free` on, or in NO_CLASS.

    The search runs on all rows with a few of each old group labelled. What it finds is a new class only if it is mostly
    of new rows and of rows that had no class, and those join it too.
    """
    rng, is_settled = np.random.default_rng(0), ~is_new & (groups != NO_CLASS)
    old, given = np.unique(groups[is_settled]), np.full(len(groups), FREE)
    for number, group in enumerate(old):
        members = rng.permutation(np.flatnonzero(is_settled & (groups == group)))
        given[members[: min(_MOST_SHOWN, (len(members) + 1) // 2)]] = number
    found, space = search(features, given, None, rng)

    units = space.place(features)
    centres = normalize(group_sums(units[is_settled], renumbered(groups[is_settled])), dim=-1)
    nearest = old[(units @ centres.T).argmax(1).numpy()]
    placed = np.where(is_new, np.where(found == NO_CLASS, NO_CLASS, nearest), groups)
    for group in range(len(old), found.max() + 1):
        members = found == group
        if (~is_settled[members]).mean() > _NEW_SHARE and is_new[members].any():
            placed[members & ~is_settled] = first_free
            first_free += 1
    return placed
