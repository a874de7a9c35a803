"""What a run's classes are called. Clusters with one name are merged, with each other or with a base class."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Self

from comex_fast.errors import InputError
from comex_fast.io.csv_input import Sheet, one_spelling, same_name, stamp_heading
from comex_fast.io.csv_output import write_csv
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.pile import DISCARDED
from comex_fast.runs.versions import Cells, Saved, cells_after, compare, stamp_of

NAMES_COLUMNS = ("cluster",), ("name",)
DISCARD = "(discard)"
"""As a label or a name, it takes photos out."""


def is_cluster_name(label: str) -> bool:
    return bool(re.fullmatch(r"novel-\d+", same_name(label)))


@dataclass(frozen=True)
class Classes:
    """The base classes and then the clusters. Their numbers never change."""

    base_names: list[str]
    clusters: int

    @cached_property
    def own_names(self) -> list[str]:
        """A cluster's is novel-0, novel-1 and so on, without any that a base class has."""
        taken = set(map(same_name, self.base_names))
        names = (f"novel-{number}" for number in range(self.clusters + len(self.base_names)))
        return self.base_names + [name for name in names if name not in taken][: self.clusters]

    @cached_property
    def number_of(self) -> dict[str, int]:
        return {DISCARD: DISCARDED} | {name: number for number, name in enumerate(self.own_names)}

    @property
    def cluster_numbers(self) -> range:
        return range(len(self.base_names), len(self.own_names))

    def labels(self, names: Mapping[int, str | int]) -> list[str]:
        """Each one's label, under the journal's `names`."""

        def label(number: int) -> str:
            passed = []
            while isinstance(name := names.get(number, ""), int) and number not in passed:
                passed.append(number)
                number = name
            if number in passed:  # They are merged in a ring.
                return self.own_names[min(passed[passed.index(number) :])]
            return DISCARD if number == DISCARDED else str(name) or self.own_names[number]

        return [label(number) for number in range(len(self.own_names))]

    def named(self, cells: Cells) -> dict[int, str | int]:
        """The journal's `names` for what these clusters are called. A class is referred to by its number."""
        return {
            number: "" if text == self.own_names[number] else self.number_of.get(text, text)
            for number, text in cells.items()
        }

    def read_names(self, path: Path, unless_listed: Mapping[int, str] = {}) -> Saved:
        """What the file calls each cluster that it names."""
        spellings, given, unlisted = {same_name(name): name for name in self.number_of}, Cells(), dict(unless_listed)
        sheet = Sheet.read(path, *NAMES_COLUMNS)
        for line, (cluster, name) in sheet.table():
            where, number = f"{path}, line {line}", self.number_of.get(cluster.casefold(), -1)
            if number not in self.cluster_numbers:
                first, last = self.own_names[len(self.base_names)], self.own_names[-1]
                raise InputError(f"{where}: there is no cluster {cluster!r}; they are {first} to {last}")
            unlisted.pop(number, None)
            if name and name not in self.base_names:
                name = one_spelling(name, spellings, where)
            if name and given.setdefault(number, name) != name:
                raise InputError(f"{where} names {cluster} {name!r}, and an earlier line names it {given[number]!r}")
        for number, name in given.items():
            if (other := given.get(self.number_of.get(name, -1), name)) != name:
                cluster = self.own_names[number]
                raise InputError(f"{path} merges {cluster} into {name}, which it renames; call both {other!r}")
        return Saved(given, unlisted, sheet.stamp)

    def names_in(self, run: RunFolder, trained: int) -> Saved:
        """A file without the row of a cluster that came after the `trained` ones is older than that cluster."""
        written = cells_after(run.journal.versions(run.names.name))
        return self.read_names(run.names, {number: name for number, name in written.items() if number >= trained})

    def typed_names(self, run: RunFolder) -> Cells:
        """The edits to names.csv that the journal does not have yet. A benchmark's run has no journal."""
        if not run.names.exists():
            return {}
        trained = sum(run.read_config().data.classes)
        return compare(run.journal.versions(run.names.name), self.names_in(run, trained)).edits

    def labels_in(self, run: RunFolder) -> list[str]:
        """By the journal and names.csv as they are now. It writes nothing."""
        return self.labels(run.journal.changes().names | self.named(self.typed_names(run)))

    def write_blank_names(self, path: Path) -> None:
        if not path.exists():
            header = ["cluster", "name", stamp_heading(stamp_of({}))]
            write_csv(path, header, ([self.own_names[number], ""] for number in self.cluster_numbers))

    def check_renaming(self, run: RunFolder, new_names: list[str]) -> None:
        """Refuse new names for the base classes that would change what names.csv means."""
        if Classes(new_names, self.clusters).own_names[len(new_names) :] != self.own_names[len(new_names) :]:
            raise InputError(f"a renamed class takes or frees a cluster's name in {run.names}; give it another name")
        for old, new in zip(self.base_names, new_names, strict=True):
            if old not in new_names and old in self.typed_names(run).values():
                advice = "rename it there too"
                raise InputError(f"{run.names} merges a cluster into {old!r}, which is now called {new!r}; {advice}")


@dataclass(frozen=True)
class Naming:
    labels: list[str]
    """What the predictor can answer: the base classes, then the novel ones."""
    num_base: int
    label_of: list[int]
    """For each base class and then each cluster, its place in `labels`. The place after those is for no class."""

    @classmethod
    def of(cls, class_labels: Sequence[str], num_base: int, is_in_use: Sequence[bool] | None = None) -> Self:
        """A label is left out if it discards, or if none of its clusters is in use."""
        used = class_labels if is_in_use is None else [*class_labels[:num_base], *compress(class_labels, is_in_use)]
        answerable = set(used) - {DISCARD}
        labels = [label for label in dict.fromkeys(class_labels) if label in answerable]
        places = {label: place for place, label in enumerate(labels)}
        return cls(labels, num_base, [places.get(label, len(labels)) for label in class_labels])

    def kind(self, place: int) -> str:
        return "base" if place < self.num_base else "novel"
