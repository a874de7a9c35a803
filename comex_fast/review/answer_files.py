"""names.csv and corrections.csv, which show the journal and which any program may edit."""

import os
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from comex_fast.data.decoding.probing import file_digest
from comex_fast.errors import InputError
from comex_fast.inference.naming import DISCARD, NAMES_COLUMNS, is_cluster_name
from comex_fast.io.csv_editing import change_keys, edit_table
from comex_fast.io.csv_input import LABEL_COLUMN, PATH_COLUMN, Sheet, one_spelling, read_table, same_name
from comex_fast.review.sorting import Photos, Sorting
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.versions import Cells, Saved, stamp_of


class PathIndex:
    """Finds the path that a cell means, once it has been through a CSV file and perhaps a spreadsheet."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.exact = {as_written(path): path for path in paths}
        self.loose = {_loosely(cell): path for cell, path in self.exact.items()}

    def find(self, cell: str) -> str | None:
        return self.exact.get(cell := as_written(cell)) or self.loose.get(_loosely(cell))


def as_written(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()


def _loosely(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip().replace("\r\n", "\n").replace("\r", "\n"))


class NamesFile:
    def __init__(self, run: RunFolder) -> None:
        self.path, self.run, self.trained = run.names, run, sum(run.read_config().data.classes)

    def read(self, sorting: Sorting) -> Saved:
        return sorting.classes.names_in(self.run, self.trained)

    def cells(self, sorting: Sorting) -> Cells:
        """What it should hold."""
        labels, own_names = sorting.class_labels, sorting.classes.own_names
        return {number: labels[number] for number in self._listed(sorting) if labels[number] != own_names[number]}

    def write(self, sorting: Sorting, changes: Cells) -> None:
        own_names, listed = sorting.classes.own_names, self._listed(sorting)
        present = {row[0].casefold() for _, row in read_table(self.path, *NAMES_COLUMNS)} if self.path.exists() else ()
        cells = self.cells(sorting)
        rows = {own_names[number]: cells.get(number, "") for number in listed if own_names[number] not in present}
        rows |= {own_names[number]: text for number, text in changes.items()}
        kept = {own_names[number] for number in listed}
        edit_table(self.path, *NAMES_COLUMNS, rows, str.casefold, kept, stamp_of(cells))

    def _listed(self, sorting: Sorting) -> list[int]:
        """A cluster that training did not make has a row only while it has photos."""
        in_use = set(np.unique(sorting.numbers).tolist())
        return [number for number in sorting.classes.cluster_numbers if number < self.trained or number in in_use]


class CorrectionsFile:
    def __init__(self, run: RunFolder, photos: Photos) -> None:
        self.path, self.run, self.photos = run.corrections, run, photos
        free = np.flatnonzero(photos.pile.is_free).tolist()
        self.digest_of = {photos.pile.paths[row]: photos.digests[row] for row in free}
        self.know(run.journal.note("former_paths", {}))
        self.unknown: list[str] = []
        """From the last `read`: a message for each line whose photo the run does not have."""

    def know(self, former_paths: dict[str, int]) -> None:
        self.digest_of = former_paths | self.digest_of
        self.index = PathIndex(self.digest_of)

    def read(self, sorting: Sorting) -> Saved:
        spellings = {same_name(name): name for name in (*sorting.classes.own_names, DISCARD)}
        cells, self.unknown = Cells(), []
        self._follow_replaced_photos(sorting)
        sheet = Sheet.read(self.path, PATH_COLUMN, LABEL_COLUMN)
        for line, (path, label) in sheet.table():
            where, digest = f"{self.path}, line {line}", self.find(path)
            label = DISCARD if same_name(label) == DISCARD else label
            if is_cluster_name(label) and same_name(label) not in spellings:
                raise InputError(f"{where}: there is no cluster {label}; to start a class, give it a name")
            if digest is not None:
                is_exact = not label or label in sorting.classes.base_names
                cells[digest] = label if is_exact else one_spelling(label, spellings, where)
            elif label and not (label == DISCARD and path and not os.path.lexists(self.run.path / path)):
                self.unknown.append(f"{where}: {path or 'a blank path'} is none of the photos in assignments.csv")
        return Saved(cells, {}, sheet.stamp)

    def cells(self, sorting: Sorting) -> Cells:
        """What it should hold."""
        return {digest: sorting.class_labels[number] for digest, number in sorting.corrections.items()}

    def write(self, sorting: Sorting, changes: Cells) -> None:
        rows = {self._path_of(digest): text for digest, text in changes.items() if digest in self.photos.row_of}
        if rows or self.path.exists():
            stamp = stamp_of(self.cells(sorting))
            edit_table(
                self.path, PATH_COLUMN, LABEL_COLUMN, rows, lambda cell: self._path_of(self.find(cell)), (), stamp
            )

    def _path_of(self, digest: int | None) -> str:
        return "" if digest is None else self.photos.pile.paths[self.photos.row_of[digest]]

    def _follow_replaced_photos(self, sorting: Sorting) -> None:
        """A line that was written for a photo stays with it, once another photo has taken its path."""
        if not (replaced := self.run.journal.note("replaced", [])):
            return
        sheet, said = Sheet.read(self.path, PATH_COLUMN, LABEL_COLUMN), self.cells(sorting)
        lines = {line: (self.find(path), label) for line, (path, label) in sheet.table()}
        unlisted = said.keys() - {digest for digest, _ in lines.values()}
        meant = {(self.digest_of.get(path), said[digest]): digest for path, digest in replaced if digest in unlisted}
        stray = meant.keys() - said.items()
        if keys := {line: self._path_of(meant[cell]) for line, cell in lines.items() if cell in stray}:
            change_keys(self.path, sheet, keys)

    def find(self, cell: str) -> int | None:
        """The digest of the photo at a path, which may be a former one, a copy's, or relative to the run."""
        path, digest = self.index.find(cell), None
        if path is None and cell and "\0" not in cell:
            file = self.run.path / Path(cell)
            path = self._by_real_path.get(os.path.realpath(file))
            with suppress(OSError):
                digest = file_digest(str(file)) if path is None and file.is_file() else None
        digest = digest if path is None else self.digest_of[path]
        return digest if digest in self.photos.row_of else None

    @cached_property
    def _by_real_path(self) -> dict[str, str]:
        return {os.path.realpath(path): path for path in self.digest_of}
