"""What a user has said, as names.csv and corrections.csv hold it. Any program may write those."""

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from filelock import FileLock

from comex_fast.csv_editing import edit_table
from comex_fast.csv_input import LABEL_COLUMN, PATH_COLUMN, one_spelling, read_table, same_name
from comex_fast.errors import InputError
from comex_fast.files import read_json, write_json
from comex_fast.inference.naming import DISCARD, NAMES_COLUMNS, cluster_names, given_names
from comex_fast.runs.folder import RunFolder

REMOVED = "removed.csv"


@dataclass(frozen=True)
class Answers:
    """As a change to the files, a blank value takes an answer back."""

    names: dict[str, str] = field(default_factory=dict)
    """By cluster."""
    corrections: dict[str, str] = field(default_factory=dict)
    """By a photo's `path_key`."""

    def __len__(self) -> int:
        return len(self.names) + len(self.corrections)

    def __or__(self, changes: Self) -> Self:
        tables = self.names | changes.names, self.corrections | changes.corrections
        return type(self)(*({key: value for key, value in table.items() if value} for table in tables))

    def at(self, keys: Self) -> Self:
        """Its values where `keys` has any, which as a change would undo `keys`."""
        return type(self)(
            {key: self.names.get(key, "") for key in keys.names},
            {key: self.corrections.get(key, "") for key in keys.corrections},
        )

    def where(self, first: Self, second: Self) -> Self:
        """Its entries at whose keys the other two agree."""

        def kept(own: dict[str, str], one: dict[str, str], other: dict[str, str]) -> dict[str, str]:
            return {key: value for key, value in own.items() if one.get(key, "") == other.get(key, "")}

        return type(self)(
            kept(self.names, first.names, second.names), kept(self.corrections, first.corrections, second.corrections)
        )


def path_key(path: str) -> str:
    """Equal for a path and for what is read back once it has been through a CSV file and a spreadsheet."""
    return unicodedata.normalize("NFC", path.encode(errors="backslashreplace").decode().strip())


def is_cluster_name(label: str) -> bool:
    return bool(re.fullmatch(r"novel-\d+", same_name(label)))


class AnswerFiles:
    """Hold `lock` from reading to writing, so that two tabs or programs do not overwrite each other."""

    def __init__(self, run: RunFolder, base_names: list[str], clusters: int, paths: Iterable[str]) -> None:
        """`paths` are those of the photos that may be corrected."""
        self.run, self.base_names, self.clusters = run, base_names, cluster_names(base_names, clusters)
        self.paths = {path_key(path): path for path in paths}
        self.lock = FileLock(run.path / ".answers.lock", is_singleton=True)
        self.deleted: list[str] = []
        """From the last `read`: a message for each discarded photo that the run has lost track of and that is gone."""
        self.last_written = run.path / ".answers.json"

    def read(self) -> tuple[Answers, list[str]]:
        """The answers, and a message for each correction whose file the run does not have."""
        names = given_names(self.run.names, self.base_names, self.clusters)
        spellings = {same_name(name): name for name in (*self.base_names, *self.clusters, *names.values())}
        table, corrections, unknown, self.deleted = self.run.corrections, {}, [], []
        for line, (path, label) in read_table(table, PATH_COLUMN, LABEL_COLUMN) if table.exists() else ():
            where, key = f"{table}, line {line}", self._key(path)
            if "\n" in label:
                raise InputError(f"{where}: the label runs over several lines; is a closing quote missing?")
            if not label:
                continue
            label = DISCARD if same_name(label) == DISCARD else label
            if is_cluster_name(label) and same_name(label) not in spellings:
                raise InputError(f"{where}: there is no cluster {label}; to start a class, give it a name")
            if key in self.paths:
                corrections[key] = label if label in self.base_names else one_spelling(label, spellings, where)
            elif label == DISCARD and path and not os.path.lexists(self.run.path / path):
                self.deleted.append(f"{where}: {path} is not there, and so is out already")
            else:
                unknown.append(
                    f"{where}: {path or 'a blank path'} is none of the photos in {self.run.assignments.name}"
                )
        return Answers(names, corrections), unknown

    def change(self, changes: Answers) -> None:
        before = self.read()[0]
        self._list_removed(before)
        if changes.names:
            edit_table(self.run.names, *NAMES_COLUMNS, changes.names, str.casefold, keep_blank=True)
        if changes.corrections:
            edit_table(self.run.corrections, PATH_COLUMN, LABEL_COLUMN, changes.corrections, self._key)
        write_json(self.last_written, vars(before | changes))

    def removed(self, now: Answers) -> Answers:
        """The answers that another program has taken out since the last change, as a stale spreadsheet's save does."""
        last = Answers(**read_json(self.last_written)) if self.last_written.exists() else Answers()
        corrections = {key: label for key, label in last.corrections.items() if key in self.paths}
        return Answers(last.names, corrections).where(now, Answers())

    def _list_removed(self, now: Answers) -> None:
        removed = self.removed(now)
        for table, columns, entries in (
            (self.run.names, NAMES_COLUMNS, removed.names),
            (self.run.corrections, (PATH_COLUMN, LABEL_COLUMN), removed.corrections),
        ):
            if entries:
                edit_table(table.with_name(f"{table.stem}-{REMOVED}"), columns[0], columns[1], entries)

    def _key(self, cell: str) -> str:
        """A path may also be relative to the run's folder, or lead through a link."""
        if (key := path_key(cell)) in self.paths or not cell or "\0" in cell:
            return key
        return self._by_real_path.get(path_key(os.path.realpath(self.run.path / Path(cell))), key)

    @cached_property
    def _by_real_path(self) -> dict[str, str]:
        return {path_key(os.path.realpath(path)): key for key, path in self.paths.items()}
