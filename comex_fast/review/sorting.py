"""Where every photo belongs, given the user's answers. The page shows this at once, and `refine` stores it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from comex_fast.discovery.communities import FREE
from comex_fast.discovery.space import Space
from comex_fast.discovery.teaching import Teacher
from comex_fast.inference.naming import DISCARD, cluster_names
from comex_fast.review.answers import Answers, path_key
from comex_fast.runs.pile import Pile

NO_LABEL = ""
"""The label of photos that seem to be of no class."""


class Sorter:
    """A pile with its neighbour graph, which takes most of the time and depends on no answer."""

    def __init__(self, pile: Pile, base_names: list[str], clusters: int) -> None:
        self.pile, self.base_names, self.clusters = pile, base_names, cluster_names(base_names, clusters)
        features, is_first = torch.from_numpy(pile.features), ~(pile.is_added | pile.is_waiting)
        self.space = Space.fit(features[is_first], pile.known[is_first], np.random.default_rng(0))
        # The photos of no class are the teacher's last group.
        groups = np.where(pile.first_groups < 0, len(base_names) + clusters, pile.first_groups)
        self.teacher = Teacher(self.space.place(features), groups, pile.known)
        self.keys = [path_key(path) for path in pile.paths]
        self.row_of = {self.keys[row]: row for row in np.flatnonzero(pile.known == FREE).tolist()}

    def sort(self, answers: Answers) -> "Sorting":
        """A name that corrections give a cluster is applied as if it stood in names.csv, where `refine` will put it."""
        names = [answers.names.get(cluster, cluster) for cluster in self.clusters]
        while True:
            sorting = self._sort_once(answers, names)
            pairs = zip(names, sorting.group_labels[len(self.base_names) :], strict=True)
            taught = {old: new for old, new in pairs if old != new and new not in self.clusters}
            if not taught:
                return replace(sorting, group_labels=[*self.base_names, *names])
            names = [taught.get(name, name) for name in names]

    def _sort_once(self, answers: Answers, cluster_labels: list[str]) -> "Sorting":
        names, name_of = (
            [*self.base_names, *cluster_labels, NO_LABEL],
            dict(zip(self.clusters, cluster_labels, strict=True)),
        )
        corrected = {self.row_of[key]: name_of.get(label, label) for key, label in answers.corrections.items()}
        labels = list(dict.fromkeys([*names, DISCARD, *sorted(corrected.values())]))
        place = {label: number for number, label in enumerate(labels)}
        fixed = np.full(len(self.pile), FREE)
        fixed[list(corrected)] = [place[label] for label in corrected.values()]

        # A discarded photo may be a blurred one of a good class, so it teaches nothing.
        is_discarded, is_named = fixed == place[DISCARD], np.array([name not in name_of for name in names])
        group_places = np.array([place[name] for name in names])
        lesson = self.teacher.teach(group_places, is_named, np.where(is_discarded, FREE, fixed))
        places = np.where(is_discarded, fixed, lesson.labels)
        doubts = np.where(places == place[DISCARD], 0, lesson.doubts)
        group_labels = [labels[number] for number in lesson.group_labels[:-1]]
        return Sorting(self, answers, labels, places, doubts, fixed != FREE, group_labels)


@dataclass(frozen=True)
class Sorting:
    sorter: Sorter
    answers: Answers
    labels: list[str]
    places: np.ndarray
    """[N]: each photo's place in `labels`."""
    doubts: np.ndarray
    is_corrected: np.ndarray
    group_labels: list[str]
    """The label of each base class and then each cluster, with the names that corrections have given."""

    @cached_property
    def is_free(self) -> np.ndarray:
        return self.sorter.pile.known == FREE

    def label_of(self, row: int) -> str:
        return self.labels[self.places[row]]

    def members(self, label: str) -> np.ndarray:
        """Its unlabelled photos, the most typical first."""
        if label not in self.labels:
            return np.zeros(0, np.int64)
        rows = np.flatnonzero(self.places == self.labels.index(label))
        units = self.sorter.teacher.units[rows]
        rows = rows[(units @ units.sum(0)).argsort(descending=True, stable=True).numpy()]
        return rows[self.is_free[rows]]

    def clusters_of(self, label: str) -> list[str]:
        own = self.group_labels[len(self.sorter.base_names) :]
        return [cluster for cluster, name in zip(self.sorter.clusters, own, strict=True) if name == label]

    def kind(self, label: str) -> str:
        if label in (NO_LABEL, DISCARD):
            return "discarded" if label else "rejected"
        return "base" if label in self.sorter.base_names else "unnamed" if label in self.sorter.clusters else "named"
