"""Where every photo is, given the journal. The page shows this at once, and `refine` stores it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from comex_fast.discovery.communities import FREE
from comex_fast.discovery.propagation import Nearest, Propagated, Propagation, Spreader, nearest_rows
from comex_fast.discovery.space import Space
from comex_fast.inference.naming import DISCARD, Classes
from comex_fast.runs.journal import Changes
from comex_fast.runs.pile import DISCARDED, NO_CLASS, Pile

NO_LABEL = ""
"""The label of photos that seem to be of no class."""


class Photos:
    """A pile, with what depends on no answer. Its neighbour graph takes a while, and is made when needed."""

    def __init__(self, pile: Pile) -> None:
        self.pile, self.digests = pile, pile.digests.tolist()
        free = np.flatnonzero(pile.is_free).tolist()
        self.row_of = {self.digests[row]: row for row in reversed(free)}
        """By digest, the first unlabelled file with that content. Any others always have its label."""
        self.first_rows = np.arange(len(pile))
        self.first_rows[free] = [self.row_of[self.digests[row]] for row in free]
        self.propagation = lru_cache(2)(self._propagation)

    @cached_property
    def units(self) -> Tensor:
        features = torch.from_numpy(self.pile.features)
        return Space.fit(features, self.pile.known, np.random.default_rng(0)).place(features)

    @cached_property
    def nearest(self) -> Nearest:
        return nearest_rows(self.units)

    @cached_property
    def spreader(self) -> Spreader:
        return Spreader(self.nearest, self.pile.first_groups)

    def take_graph_of(self, other: "Photos") -> None:
        """If that has the same photos and has made it already."""
        if all(np.array_equal(getattr(self.pile, name), getattr(other.pile, name)) for name in ("features", "known")):
            vars(self).update({name: value for name, value in vars(other).items() if name in ("units", "nearest")})

    def with_values(self, column: np.ndarray, values: dict[int, int]) -> np.ndarray:
        """A copy of the column, with these values by digest."""
        column, present = column.copy(), [digest for digest in values if digest in self.row_of]
        column[[self.row_of[digest] for digest in present]] = [values[digest] for digest in present]
        return column[self.first_rows]

    def among(self, digests: Iterable[int]) -> np.ndarray:
        """For each photo, whether it has one of these digests."""
        return self.with_values(np.zeros(len(self.pile), bool), dict.fromkeys(digests, True))

    def _propagation(self, groups: bytes) -> Propagation:
        """The photos of no class are its group 0."""
        return Propagation(self.units, self.spreader, 1 + np.frombuffer(groups, np.int64), self.pile.known)


@dataclass(frozen=True)
class Sorting:
    photos: Photos
    classes: Classes
    said: Changes

    def after(self, changes: Changes) -> Self:
        clusters = max(
            [self.classes.clusters, *(1 + number - len(self.classes.base_names) for number in changes.names)]
        )
        return type(self)(self.photos, Classes(self.classes.base_names, clusters), self.said | changes)

    @cached_property
    def class_labels(self) -> list[str]:
        """By class. The last two are those of DISCARDED and NO_CLASS, which count from the end."""
        return [*self.classes.labels(self.said.names), DISCARD, NO_LABEL]

    @cached_property
    def labels(self) -> list[str]:
        """Each label once. A base class has its own number as its place here."""
        return list(dict.fromkeys(self.class_labels))

    @cached_property
    def place_of_class(self) -> np.ndarray:
        place_of = {label: place for place, label in enumerate(self.labels)}
        return np.array([place_of[label] for label in self.class_labels])

    @cached_property
    def corrections(self) -> dict[int, int]:
        """The class that the user has given each photo, by digest."""
        said = self.said.labels.items()
        return {digest: number for digest, number in said if number is not None and digest in self.photos.row_of}

    @cached_property
    def numbers(self) -> np.ndarray:
        """[N]: each photo's class, NO_CLASS or DISCARDED."""
        pile = self.photos.pile
        moved = np.where(pile.is_copy, pile.first_groups, self.photos.with_values(pile.first_groups, self.said.moved))
        return self.photos.with_values(moved, self.corrections)

    @cached_property
    def places(self) -> np.ndarray:
        """[N]: each photo's place in `labels`."""
        return self.place_of_class[self.numbers]

    @cached_property
    def is_corrected(self) -> np.ndarray:
        return self.photos.among(self.corrections)

    @property
    def is_free(self) -> np.ndarray:
        return self.photos.pile.is_free

    @property
    def is_discarded(self) -> np.ndarray:
        return self.places == self.labels.index(DISCARD)

    @cached_property
    def groups(self) -> np.ndarray:
        """[N]: as `numbers`, where the photos of a discarded class are DISCARDED too."""
        return np.where(self.is_discarded, DISCARDED, self.numbers)

    @cached_property
    def starts(self) -> np.ndarray:
        """[N]: the classes from which the propagation starts."""
        return self.photos.with_values(self.photos.pile.first_groups.astype(np.int64), self.said.split_off)

    @cached_property
    def propagated(self) -> Propagated:
        """The places that the corrections speak for. A discarded photo has no say: it may only be blurred."""
        answers = np.where(self.is_corrected & ~self.is_discarded, self.places, FREE)
        propagation = self.photos.propagation(self.starts.tobytes())
        return propagation.propagate(np.append(self.place_of_class[NO_CLASS], self.place_of_class[:-2]), answers)

    @cached_property
    def doubts(self) -> np.ndarray:
        return np.where(self.is_discarded | self.photos.pile.is_copy, 0, self.propagated.doubts)

    def class_for(self, label: str, own: int) -> int:
        """A class with this label, for a photo that is in the class `own`."""
        if label in (DISCARD, NO_LABEL):
            return DISCARDED if label else NO_CLASS
        return own if self.class_labels[own] == label else min(self.classes_of(label), key=self.last_merge)

    def last_merge(self, number: int) -> int:
        """The turn of the last merge that took this class into another, or 0."""
        return max((turn for turn, _, _ in self.said.merges.get(number, ())), default=0)

    def classes_of(self, label: str) -> list[int]:
        return self._classes_by_label.get(label, [])

    @cached_property
    def _classes_by_label(self) -> dict[str, list[int]]:
        numbers = defaultdict(list)
        for number, label in enumerate(self.class_labels[:-2]):
            numbers[label].append(number)
        return numbers

    @cached_property
    def _split_labels(self) -> set[str]:
        """Those such as "heron (2)", which a split gave and no user chose."""
        labels = (self.class_labels[number] for number in set(self.said.split_off.values()))
        return {label for label in labels if re.fullmatch(r".+ \(\d+\)", label)}

    def label_of(self, row: int | np.integer) -> str:
        return self.labels[self.places[row]]

    def members(self, label: str) -> np.ndarray:
        """Its unlabelled photos, the most typical first."""
        if label not in self.labels:
            return np.zeros(0, np.int64)
        rows = np.flatnonzero(self.places == self.labels.index(label))
        units = self.photos.units[rows]
        rows = rows[(units @ units.sum(0)).argsort(descending=True, stable=True).numpy()]
        return rows[self.is_free[rows]]

    def kind(self, label: str) -> str:
        if label in (NO_LABEL, DISCARD):
            return "discarded" if label else "rejected"
        if label in self.classes.base_names:
            return "base"
        return "unnamed" if label in self.classes.number_of or label in self._split_labels else "named"
