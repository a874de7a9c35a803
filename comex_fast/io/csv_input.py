"""Reads the CSV files that users write, as spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from comex_fast.errors import InputError
from comex_fast.io.csv_output import unescaped

_DELIMITERS = ",;\t|"
_MARK = "\ufeff"
_STAMP = re.compile("version([0-9a-f]{8})")
Row = tuple[int, list[str]]
Column = tuple[str, ...]
"""A column's own heading, and any others that it may have."""
PATH_COLUMN = ("path", "file", "filename", "filepath", "image", "imagepath", "imagename", "photo")
LABEL_COLUMN = ("label", "class", "classname", "category")


@dataclass(frozen=True)
class Sheet:
    """A CSV file, with the places of the columns that were asked for."""

    lines: list[str]
    has_mark: bool
    """Whether it begins with a byte order mark, by which Excel knows UTF-8."""
    delimiter: str
    header: tuple[int, int, list[str]]
    """Its first and last line number, and its cells."""
    places: list[int]
    rows: list[tuple[int, int, list[str]]]
    """The same for each row below it."""

    @classmethod
    def read(cls, path: Path, *columns: Column) -> Self:
        try:
            return cls._of(path, path.read_bytes().decode(), columns)
        except UnicodeDecodeError:
            raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None

    @classmethod
    def blank(cls, path: Path, *columns: Column) -> Self:
        return cls._of(path, ",".join(column[0] for column in columns), columns)

    @classmethod
    def _of(cls, path: Path, text: str, columns: tuple[Column, ...]) -> Self:
        lines = io.StringIO(text.removeprefix(_MARK), newline="").readlines()
        start, delimiter = _find_header(path, lines, columns)
        top, *below = _rows(path, lines, start, delimiter)
        header, rows = [_heading(cell) for cell in top[2]], []
        places = [_place(path, header, column) for column in columns]
        for first, last, cells in below:
            cells += [""] * (len(header) - len(cells))
            if all(_heading(cells[place]) == header[place] for place in places):  # Joined files repeat their header.
                continue
            if any(cells[len(header) :]) or any(cells[place] for place in _stamps(header)):
                raise InputError(
                    f"{path}, line {first} has more cells than the header has columns. Put a name that holds a "
                    "delimiter in quotes, and give notes a column of their own"
                )
            rows.append((first, last, cells))
        return cls(lines, text.startswith(_MARK), delimiter, top, places, rows)

    @property
    def stamps(self) -> dict[int, int]:
        """By its place, the number in a heading that `stamp_heading` gave. Such a heading has no cells below it."""
        return _stamps(list(map(_heading, self.header[2])))

    @property
    def stamp(self) -> int | None:
        return next(iter(self.stamps.values()), None)

    def table(self) -> list[Row]:
        """Each row's line number and its cells in the columns that were asked for, unless all of those are blank."""
        rows = ((line, [cells[place] for place in self.places]) for line, _, cells in self.rows)
        return [(line, cells) for line, cells in rows if any(cells)]


def read_table(path: Path, *columns: Column) -> list[Row]:
    return Sheet.read(path, *columns).table()


def stamp_heading(stamp: int) -> str:
    return f"version {stamp:08x}"


def _stamps(header: list[str]) -> dict[int, int]:
    matches = enumerate(map(_STAMP.fullmatch, header))
    return {place: int(match[1], 16) for place, match in matches if match}


def same_name(name: str) -> str:
    """Equal for names that differ only in case, spacing or a closing mark."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".,;\0")


def one_spelling(name: str, spellings: dict[str, str], where: str) -> str:
    """Record `name` in `spellings`, and refuse it if it may be a mistyped copy of an earlier one."""
    if "\n" in name or "\r" in name:
        raise InputError(f"{where}: the name runs over several lines; is a closing quote missing?")
    if "\0" in name:
        raise InputError(f"{where}: the name holds a NUL character")
    name = unicodedata.normalize("NFC", name)
    earlier = spellings.setdefault(same_name(name), name)
    if unicodedata.normalize("NFC", earlier) != name:
        raise InputError(
            f"{where}: {name!r} and {earlier!r} differ only in case, spacing or a closing mark. "
            "Spell them alike if they are one class"
        )
    return earlier


def _find_header(path: Path, lines: list[str], columns: tuple[Column, ...]) -> tuple[int, str]:
    """The first line that names every column, and its delimiter, which is the file's."""
    for start, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            headings = [_heading(cell) for cell in line.split(delimiter)]
            if all(set(column) & set(headings) for column in columns):
                return start, delimiter
    wanted = " and ".join(column[0] for column in columns)
    raise InputError(f"{path} needs a header row with the columns {wanted}, separated by commas or semicolons")


def _rows(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, start + reader.line_num, [unescaped(place, cell.strip()) for place, cell in enumerate(cells)]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}") from error


def _place(path: Path, header: list[str], column: Column) -> int:
    """A column's own name wins over its other headings."""
    found = [place for place, heading in enumerate(header) if heading == column[0]]
    found = found or [place for place, heading in enumerate(header) if heading in column]
    if len(found) != 1:
        headings = " and ".join(header[place] for place in found) or "none"
        raise InputError(f"{path} must have one {column[0]} column, and has {headings}")
    return found[0]


def _heading(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.casefold()))
