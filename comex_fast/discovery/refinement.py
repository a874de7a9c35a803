"""Refines groups around their centres, as k-means does, and dissolves those that explain too little.

A graph follows classes of any shape, but among noisy classes it also finds small knots that are none. Centres average
that noise away. A row can move only to a group that one of its neighbours is in, so a group apart stays apart.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from comex_fast.discovery.communities import FREE
from comex_fast.discovery.groups import group_sums, renumbered
from comex_fast.discovery.matching import count_pairs

_CHUNK = 2048
_SMALLEST_CLASS = 4
# The two halves of one Gaussian lie 2.7 apart.
_LEAST_SEPARATION = 3.3
# They also share that class's direction. Two noisy classes overlap as much, but their centres do not.
_LEAST_COSINE = 0.6
# The share of a class's labelled rows that must point to a new group.
_PULL_ON_LABELS = 0.15
# A group of the typical size needs this much evidence for each row, and a smaller one more, up to the second figure.
_EVIDENCE = 0.06
_CLEAR_EVIDENCE = 0.2
# Where the known classes themselves have little, this share of theirs is enough. A small class does not tell.
_OF_KNOWN_EVIDENCE, _LEAST_EVIDENCE, _TELLING_SIZE = 0.9, 0.02, 40
# A group is foreign if, as a part of known classes, it should draw this many labelled rows, and draws under this share.
_TELLING_LABELS, _FOREIGN_SHARE = 25, 0.35
_FOREIGN_WEIGHT = 3


class Fit(NamedTuple):
    """For each row."""

    own: np.ndarray
    """Its cosine with the centre of the other rows of its group."""
    rival: np.ndarray
    """The nearest other group that it could move to, or its own if there is none."""
    rival_cosine: np.ndarray


@dataclass(frozen=True)
class Refiner:
    units: Tensor
    neighbours: np.ndarray
    given: np.ndarray

    @property
    def classes(self) -> int:
        return int(self.given.max()) + 1

    def fit(self, groups: np.ndarray) -> Fit:
        totals, numbers = group_sums(self.units, groups), torch.tensor(groups)
        lengths, parts = totals.norm(dim=1).clamp_min(1e-6), []
        for start in range(0, len(groups), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            own, products = numbers[chunk, None], self.units[chunk] @ totals.T
            product = products.gather(1, own)
            without_itself = (product - 1) / (lengths[own] ** 2 - 2 * product + 1).clamp_min(1e-4).sqrt()
            options = torch.cat([own, numbers[self.neighbours[chunk]]], 1)
            cosine, best = (products / lengths).gather(1, options).masked_fill(options == own, -1).max(1, keepdim=True)
            parts.append((without_itself.clamp(-1, 1), options.gather(1, best), cosine))
        return Fit(*(torch.cat(each)[:, 0].numpy() for each in zip(*parts, strict=True)))

    def refined(self, groups: np.ndarray, rounds: int) -> np.ndarray:
        """After rounds in which each unlabelled row goes to the nearest centre."""
        for _ in range(rounds):
            fit, centres = self.fit(groups), normalize(group_sums(self.units, groups), dim=-1)
            own = torch.einsum("nd,nd->n", self.units, centres[groups]).numpy()
            moves = (fit.rival_cosine > own) & (self.given == FREE)
            if not moves.any():
                break
            groups = renumbered(np.where(moves, fit.rival, groups))
        return groups

    def with_parts_of_known_classes(self, groups: np.ndarray, fewest: int) -> np.ndarray:
        """A known class takes a new group if many of its labelled rows would go there, were their labels hidden."""
        classes, is_labelled = self.classes, self.given != FREE
        while (count := int(groups.max()) + 1) > max(fewest, classes) and classes:
            fit = self.fit(groups)
            would_go = self._would_leave(fit) & (fit.rival >= classes)
            votes = count_pairs(self.given[would_go], fit.rival[would_go], (classes, count))
            shares = votes / np.bincount(self.given[is_labelled])[:, None]
            known, new = np.unravel_index(shares.argmax(), shares.shape)
            if shares[known, new] < _PULL_ON_LABELS:
                break
            groups = renumbered(np.where(groups == new, known, groups))
        return groups

    def with_halves_joined(self, groups: np.ndarray, fewest: int) -> np.ndarray:
        """Join each new group to its main rival, if the two lie along their axis like the halves of one class."""
        classes = self.classes
        while (count := int(groups.max()) + 1) > max(fewest, classes):
            rivals, home, touched = self.fit(groups).rival, np.arange(count), set[int]()
            members = np.split(groups.argsort(kind="stable"), np.bincount(groups).cumsum()[:-1])
            for group in range(classes, count):
                others = rivals[members[group]][rivals[members[group]] != group]
                other = int(np.bincount(others).argmax()) if len(others) else group
                if other == group or {group, other} & touched or count - len(touched) // 2 <= fewest:
                    continue
                if are_halves(self.units[members[group]], self.units[members[other]]):
                    home[group] = other
                    touched |= {group, other}
            if not touched:
                break
            groups = renumbered(home[groups])
        return groups

    def without_weak(self, groups: np.ndarray, fewest: int, most: float) -> np.ndarray:
        """Dissolve new groups, weakest first, while one is weak or there are more than `most`."""
        classes, needed = self.classes, self._needed_evidence(groups)
        while (count := int(groups.max()) + 1) > max(fewest, classes, 1):
            fit, sizes = self.fit(groups), np.bincount(groups)
            strengths = _strengths(fit, groups, sizes, needed)
            strengths[self._is_foreign(fit, groups)] *= _FOREIGN_WEIGHT
            order = classes + strengths[classes:].argsort(kind="stable")
            weak = order[strengths[order] < 1][: count - fewest]
            if not len(weak) and count <= most:
                break
            leaving = np.isin(groups, _independent(weak, groups, fit.rival) if len(weak) else order[:1])
            groups = self.refined(renumbered(self._moved_out(groups, leaving, fit.rival)), 1)
        return groups

    def without_scraps(self, groups: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Too few rows for a class go back to the known one of `earlier`, if they fit it as its labelled rows do."""
        cosines, is_labelled, least = self.fit(earlier).own, self.given != FREE, np.full(earlier.max() + 1, np.inf)
        np.minimum.at(least, self.given[is_labelled], cosines[is_labelled])
        is_scrap = (np.bincount(groups) < _SMALLEST_CLASS)[groups] & (cosines >= least[earlier])
        return renumbered(np.where(is_scrap, earlier, groups))

    def _would_leave(self, fit: Fit) -> np.ndarray:
        """The labelled rows that would go to their rival, were their labels hidden."""
        return (self.given != FREE) & (fit.rival_cosine > fit.own)

    def _is_foreign(self, fit: Fit, groups: np.ndarray) -> np.ndarray:
        """For each group, whether the labelled rows of the known classes next to it say that it is no part of them."""
        sizes, is_labelled, borders = np.bincount(groups), self.given != FREE, fit.rival < self.classes
        labelled = np.bincount(self.given[is_labelled])
        unlabelled = sizes[: self.classes] - labelled
        inherited = count_pairs(groups[borders], fit.rival[borders], (len(sizes), self.classes))
        expected = (labelled * inherited / (inherited + unlabelled + 1)).sum(1)
        drawn = np.bincount(fit.rival[self._would_leave(fit)], minlength=len(sizes))
        return (expected > _TELLING_LABELS) & (drawn < _FOREIGN_SHARE * expected)

    def _needed_evidence(self, groups: np.ndarray) -> float:
        of_known = _evidence(self.fit(groups), groups)[: self.classes]
        of_known = of_known[np.bincount(groups)[: self.classes] >= _TELLING_SIZE]
        if not len(of_known):
            return _EVIDENCE
        return float(np.clip(_OF_KNOWN_EVIDENCE * np.median(of_known), _LEAST_EVIDENCE, _EVIDENCE))

    def _moved_out(self, groups: np.ndarray, leaving: np.ndarray, rival: np.ndarray) -> np.ndarray:
        """A leaving row goes to its rival. Without one that stays, it goes to the nearest centre of all that do."""
        gone = np.unique(groups[leaving])
        moved = np.where(leaving, rival, groups)
        stranded = np.isin(moved, gone)
        cosines = self.units[torch.from_numpy(stranded)] @ normalize(group_sums(self.units, groups), dim=-1).T
        cosines[:, gone] = -2
        moved[stranded] = cosines.argmax(1).numpy()
        return moved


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


def _evidence(fit: Fit, groups: np.ndarray) -> np.ndarray:
    """Each group's mean. A row's evidence is how much of it its own centre alone explains."""

    def unexplained(cosines: np.ndarray) -> np.ndarray:
        return np.log1p(-(cosines.clip(0, 0.995) ** 2))

    return np.bincount(groups, unexplained(fit.rival_cosine) - unexplained(fit.own)) / np.bincount(groups)


def _strengths(fit: Fit, groups: np.ndarray, sizes: np.ndarray, needed: float) -> np.ndarray:
    """Each group's evidence over what it needs."""
    strengths = _evidence(fit, groups) / np.minimum(_CLEAR_EVIDENCE, needed * np.median(sizes[groups]) / sizes)
    is_apart = np.bincount(groups, fit.rival == groups) > 0.9 * sizes
    return np.where(sizes < _SMALLEST_CLASS, 0, np.where(is_apart, np.maximum(strengths, 1), strengths))


def _independent(weak: np.ndarray, groups: np.ndarray, rival: np.ndarray) -> list[int]:
    """Some of the weakest, to dissolve at once. None is the main heir of another, as it may be strong after that."""
    chosen, heirs = list[int](), set[int]()
    for group in weak[: max(1, len(weak) // 4)].tolist():
        heir = int(np.bincount(rival[groups == group]).argmax())
        if group not in heirs and heir not in chosen:
            chosen.append(group)
            heirs.add(heir)
    return chosen
