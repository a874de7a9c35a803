"""Joins the parts of large and varied classes. Each part of one is a fine community, so the graph cannot tell."""

import numpy as np
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from comex_fast.discovery.communities import FREE
from comex_fast.discovery.groups import group_sums, renumbered
from comex_fast.discovery.refinement import fit_of
from comex_fast.discovery.separation import dip

_LEAST_COSINE = 0.5
_DEEPEST_DIP = 0.25
_LEAST_MENDED, _LEAST_WIDENING = 0.045, 2
_UNCONFIRMED_REACH = 0.1


def joined(features: Tensor, units: Tensor, given: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Groups are joined if they lie nearer than any two known classes do, and the density does not dip between them.

    Kindred classes can lie so too, so the labelled rows must confirm that classes were cut apart. Either some of them
    lie in a new group that is now joined to their class, or their classes are far wider than the new groups. Without
    that, only much nearer groups are joined.
    """
    known, is_labelled = int(given.max()) + 1, given != FREE
    if known < 2 or groups.max() < known:
        return groups
    # `units` are whitened, which stretches the small differences between the parts of a class.
    centred = normalize(features, dim=-1)
    centred = centred - centred.mean(0)
    apart = 1 - _cosines(centred[is_labelled], given[is_labelled]).max()
    wholes, fit = _wholes(centred, units, groups, known, max(_LEAST_COSINE, 1 - apart)), fit_of(units, groups)

    mended = (is_labelled & (fit.rival_cosine > fit.own) & (wholes[fit.rival] == given)).sum()
    of_known, of_new = _width(centred, groups, is_labelled), _width(centred, groups, groups >= known)
    if mended <= max(1, _LEAST_MENDED * is_labelled.sum()) and of_known <= _LEAST_WIDENING * of_new:
        wholes = _wholes(centred, units, groups, known, max(_LEAST_COSINE, 1 - _UNCONFIRMED_REACH * apart))
    return wholes[groups]


def _width(rows: Tensor, groups: np.ndarray, among: np.ndarray) -> float:
    """Among some of the rows, a usual one's cosine distance from the centre of its group."""
    rows, groups = rows[among], groups[among]
    centres = group_sums(rows, groups)[groups]
    return 1 - float(cosine_similarity(rows, centres).median())


def _wholes(centred: Tensor, units: Tensor, groups: np.ndarray, known: int, least_cosine: float) -> np.ndarray:
    """For each group, the one that it ends in. Two of the first `known` are never joined, and keep their numbers."""
    wholes = np.arange(groups.max() + 1)
    while True:
        present = wholes[groups]
        cosines, roots = _cosines(centred, present), np.arange(wholes.max() + 1)
        pairs = np.argwhere(cosines > least_cosine)
        for pair in pairs[np.argsort(-cosines[tuple(pairs.T)], kind="stable")]:
            kept, gone = sorted(roots[pair])
            if kept != gone and gone >= known and dip(*(units[present == own] for own in pair)) > _DEEPEST_DIP:
                roots[roots == gone] = kept
        if len(np.unique(roots)) == len(roots):
            return wholes
        wholes = renumbered(roots)[wholes]


def _cosines(rows: Tensor, groups: np.ndarray) -> np.ndarray:
    """[groups, groups]: between their centres above the diagonal, and 0 elsewhere."""
    centres = normalize(group_sums(rows, groups), dim=-1)
    return (centres @ centres.T).triu(1).numpy()
