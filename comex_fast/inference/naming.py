"""names.csv, where a user names clusters. Clusters with one name are merged, with each other or a base class."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from comex_fast.csv_input import one_spelling, read_table, same_name
from comex_fast.errors import InputError
from comex_fast.files import write_csv

NAMES_COLUMNS = ("cluster",), ("name",)
DISCARD = "(discard)"
"""As a label or a name, it takes photos out."""


@dataclass(frozen=True)
class Naming:
    labels: list[str]
    """What the predictor can answer: the base classes, then the novel ones."""
    num_base: int
    label_of: list[int]
    """For each base class and then each cluster, its place in `labels`."""

    @classmethod
    def read(cls, path: Path, base_names: Sequence[str], clusters: int) -> Self:
        own_names = cluster_names(base_names, clusters)
        given = given_names(path, base_names, own_names)
        names = [*base_names, *(given.get(name) or name for name in own_names)]
        places = {label: place for place, label in enumerate(dict.fromkeys(names))}
        return cls(list(places), len(base_names), [places[name] for name in names])

    def kind(self, place: int) -> str:
        return "base" if place < self.num_base else "novel"


def write_blank_names(path: Path, base_names: Sequence[str], clusters: int) -> None:
    if not path.exists():
        write_csv(path, ["cluster", "name"], ([name, ""] for name in cluster_names(base_names, clusters)))


def check_renaming(path: Path, old_names: list[str], new_names: list[str], clusters: int) -> None:
    """Refuse new names for the base classes that would change what names.csv means."""
    if old_names == new_names or not path.exists():
        return
    if cluster_names(old_names, clusters) != cluster_names(new_names, clusters):
        raise InputError(f"a renamed class takes or frees a cluster's name in {path}; give it another name")
    given = given_names(path, new_names, cluster_names(new_names, clusters)).values()
    for old, new in zip(old_names, new_names, strict=True):
        if old in given and old not in new_names:
            raise InputError(f"{path} merges a cluster into {old!r}, which is now called {new!r}; rename it there too")


def cluster_names(base_names: Sequence[str], clusters: int) -> list[str]:
    """novel-0, novel-1 and so on, without any that an earlier run has already handed to a base class."""
    taken = set(map(same_name, base_names))
    names = (f"novel-{number}" for number in range(clusters + len(base_names)))
    return [name for name in names if name not in taken][:clusters]


def given_names(path: Path, base_names: Sequence[str], own_names: list[str]) -> dict[str, str]:
    """What the file calls each cluster that it names."""
    if not path.exists():
        return {}
    spellings = {same_name(name): name for name in (*base_names, *own_names, DISCARD)}
    given: dict[str, str] = {}
    for line, (cluster, name) in read_table(path, *NAMES_COLUMNS):
        where, cluster = f"{path}, line {line}", cluster.casefold()
        if cluster not in own_names:
            raise InputError(f"{where}: there is no cluster {cluster!r}; they are {own_names[0]} to {own_names[-1]}")
        if "\n" in name:
            raise InputError(f"{where}: the name runs over several lines; is a closing quote missing?")
        if name and name not in base_names:
            name = one_spelling(name, spellings, where)
        if name and given.setdefault(cluster, name) != name:
            raise InputError(f"{where} names {cluster} {name!r}, and an earlier line names it {given[cluster]!r}")
    for cluster, name in given.items():
        if given.get(name, name) != name:
            raise InputError(f"{path} merges {cluster} into {name}, which it renames; call both {given[name]!r}")
    return given
