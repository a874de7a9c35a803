"""journal.sqlite: everything that a user has said about a run. Each change to it is one transaction."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from comex_fast.errors import InputError
from comex_fast.runs.versions import Version

_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS entries (number INTEGER PRIMARY KEY, title TEXT, changes TEXT, is_undone DEFAULT 0)",
    "CREATE TABLE IF NOT EXISTS versions (number INTEGER PRIMARY KEY, file TEXT, cells TEXT, is_typed INTEGER)",
    "CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT)",
)
# An undone entry has this mark until a new entry is made, and 1 from then on.
_REDOABLE = 2


@dataclass(frozen=True)
class Changes:
    """What an action does, or all of them together. A class is known by its number, and a photo by its digest.

    They hold the whole effect, so the labels follow from the journal without running the propagation again.
    """

    names: dict[int, str | int] = field(default_factory=dict)
    """By cluster: its name, a blank, or the number of the class that it is merged into, which may be DISCARDED."""
    labels: dict[int, int | None] = field(default_factory=dict)
    """By photo: the class that the user gave it, or None where that was taken back."""
    moved: dict[int, int] = field(default_factory=dict)
    """By photo: the class that it went to along with others."""
    split_off: dict[int, int] = field(default_factory=dict)
    """By photo: the class that a split gave it, from which later propagation starts."""
    taken_back: dict[int, bool] = field(default_factory=dict)
    """The photos that the user took back after they had followed. They follow no more."""
    named_by: dict[int, list[int]] = field(default_factory=dict)
    """By cluster: the photos whose labels gave it its name."""
    merges: dict[int, list[tuple[int, str, list[int]]]] = field(default_factory=dict)
    """By cluster, each merge that stands: its turn among all, the label before, and the photos labelled by then."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __or__(self, later: Self) -> Self:
        return type(self)(**{name: table | getattr(later, name) for name, table in vars(self).items()})


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def has_begun(self) -> bool:
        return bool(self._query("SELECT 1 FROM notes"))

    def changes(self, among: slice = slice(None)) -> Changes:
        """Of all the entries that stand, or of some of them."""
        total = Changes()
        for (text,) in self._query("SELECT changes FROM entries WHERE NOT is_undone ORDER BY number")[among]:
            for name, pairs in json.loads(text).items():
                getattr(total, name).update(pairs)
        return total

    def last_title(self) -> str | None:
        rows = self._query("SELECT title FROM entries WHERE NOT is_undone ORDER BY number DESC LIMIT 1")
        return json.loads(rows[0][0]) or None if rows else None

    def next_title(self) -> str | None:
        """Of the entry that `redo` would bring back."""
        rows = self._query("SELECT title FROM entries WHERE is_undone = ? ORDER BY number LIMIT 1", _REDOABLE)
        return json.loads(rows[0][0]) if rows else None

    def versions(self, file: str) -> list[Version]:
        rows = self._query("SELECT cells, is_typed FROM versions WHERE file = ? ORDER BY number", file)
        return [Version(dict(json.loads(cells)), bool(is_typed)) for cells, is_typed in rows]

    def note(self, name: str, default: Any) -> Any:
        rows = self._query("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else default

    def write(
        self, title: str = "", changes: Changes = Changes(), versions: Mapping[str, Version] = {}, **notes: Any
    ) -> None:
        """The `changes` make an entry, which Undo calls by its `title`. One without a title cannot be undone."""
        with self._transaction() as database:
            if changes:
                tables = {name: list(table.items()) for name, table in vars(changes).items()}
                values = json.dumps(title), json.dumps(tables)
                database.execute("UPDATE entries SET is_undone = 1 WHERE is_undone = ?", [_REDOABLE])
                database.execute("INSERT INTO entries (title, changes) VALUES (?, ?)", values)
            for file, (cells, is_typed) in versions.items():
                version = file, json.dumps(list(cells.items())), is_typed
                database.execute("INSERT INTO versions (file, cells, is_typed) VALUES (?, ?, ?)", version)
            for name, value in notes.items():
                database.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", (name, json.dumps(value)))

    def undo(self) -> None:
        with self._transaction() as database:
            last = "SELECT max(number) FROM entries WHERE NOT is_undone"
            database.execute(f"UPDATE entries SET is_undone = ? WHERE number = ({last})", [_REDOABLE])

    def redo(self) -> None:
        with self._transaction() as database:
            first = "SELECT min(number) FROM entries WHERE is_undone = ?"
            database.execute(f"UPDATE entries SET is_undone = 0 WHERE number = ({first})", [_REDOABLE])

    def _query(self, query: str, *values: Any) -> list[Any]:
        if not self.path.exists():
            return []
        with self._connected() as database:
            is_blank = not database.execute("SELECT 1 FROM sqlite_master").fetchall()
            return [] if is_blank else database.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connected() as database, database:
            database.execute("BEGIN IMMEDIATE")
            for statement in _SCHEMA:
                database.execute(statement)
            yield database

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as database:
                yield database
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot use {self.path}: {error}") from error
        except sqlite3.DatabaseError as error:
            advice = "Move it away, and the answers are read again from names.csv and corrections.csv"
            raise InputError(f"{self.path} is damaged: {error}. {advice}") from error
