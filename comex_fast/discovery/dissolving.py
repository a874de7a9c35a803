"""Dissolves the groups of a fine cut that are no class: the parts of another group, and the knots in noise."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import diags_array
from torch import Tensor

from comex_fast.discovery.communities import FREE, Graph, coarsen
from comex_fast.discovery.constants import Constants
from comex_fast.discovery.refinement import Fit, fit_of, refined, without

_TINY = 1e-6
# Centres that serve rows alike to within this share are all but one, and ever less of a link joins their groups.
_SAME_CENTRE = 0.01


@dataclass(frozen=True)
class Dissolver:
    units: Tensor
    graph: Graph
    given: np.ndarray
    constants: Constants

    def dissolve(self, groups: np.ndarray, fewest: int) -> np.ndarray:
        """Weak groups go, smallest first. Unless `fewest` is 0, exactly so many stay, and so others may go too."""
        classes = int(self.given.max()) + 1
        while (count := int(groups.max()) + 1) > max(fewest, classes, 1):
            strengths, partners = self.strengths(groups)
            by_size = classes + np.bincount(groups)[classes:].argsort(kind="stable")
            weak = by_size[strengths[by_size] < 0]
            if len(weak):
                gone = _independent(weak, partners)[: count - fewest]
            elif fewest:
                gone = [classes + int(strengths[classes:].argmin())]
            else:
                break
            groups = without(self.units, groups, gone)
            groups = refined(self.units, self.given, groups, self.constants.label_weight, 1, fewest)
        return groups

    def strengths(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each group, a logarithm that is above 0 for a class, and the group that it is linked to most."""
        constants, fit, sizes = self.constants, fit_of(self.units, groups), np.bincount(groups)
        # Near 1 where other centres would serve its rows as well as its own, and near 0 for a group apart.
        rivalry = np.bincount(groups, fit.rival_cosine).clip(_TINY) / np.bincount(groups, fit.own).clip(_TINY)

        between = coarsen(self.graph, groups)
        inside, total = between.diagonal(), between.sum(1)
        outward = between - diags_array(inside)
        partners, strongest = np.ravel(outward.argmax(1)), outward.max(1).toarray().ravel()
        # A community has more of its edges inside than outside (Radicchi et al. 2004).
        as_community = np.log(inside.clip(_TINY) / (total - inside).clip(_TINY))

        likeness = np.maximum(rivalry, _SAME_CENTRE / (1 - rivalry).clip(_TINY))
        link = strongest / total * likeness * sizes**constants.link_size_power
        as_whole = np.log(constants.most_link / link.clip(_TINY))

        # The less of a usual row its centre explains, the larger the knots that chance makes. The cut of a small set
        # is finer, so there each row counts for more.
        clearness = -np.log1p(-(np.median(fit.own).clip(0.01, 0.99) ** 2)) / rivalry
        row_weight = max(1, constants.least_resolution * constants.rows_per_resolution / len(groups))
        as_real = np.log(sizes * row_weight * clearness**constants.clearness_power / constants.least_size)

        labelled = np.bincount(groups, self.given != FREE) / sizes
        of_rivals, drawn = np.bincount(groups, labelled[fit.rival]) / sizes, self._drawn_labels(fit, sizes)
        as_whole += constants.missing_labels_weight * (labelled[partners] - drawn)
        as_apart = np.minimum(as_community, as_real) + constants.missing_labels_weight * (of_rivals - drawn)
        return np.minimum(as_whole, as_apart), partners

    def _drawn_labels(self, fit: Fit, sizes: np.ndarray) -> np.ndarray:
        """The labelled share that each group would have, were the labels hidden.

        A part of a known class draws that class's labelled rows, and a new class does not. Those rows have pulled their
        own centre towards them, so each that is drawn counts twice.
        """
        drawn = np.bincount(fit.rival[(self.given != FREE) & (fit.rival_cosine > fit.own)], minlength=len(sizes))
        return 2 * drawn / (drawn + sizes)


def _independent(weak: np.ndarray, partners: np.ndarray) -> list[int]:
    """Some of the first, to dissolve at once. None is another's partner, as it may be strong once it has inherited."""
    chosen, heirs = list[int](), set[int]()
    for group in weak[: max(1, len(weak) // 3)].tolist():
        if group not in heirs and partners[group] not in chosen:
            chosen.append(group)
            heirs.add(int(partners[group]))
    return chosen
