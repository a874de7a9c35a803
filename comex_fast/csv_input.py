"""Reads the CSV files that users write, as spreadsheets save them."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from comex_fast.errors import InputError
from comex_fast.files import FORMULA_STARTS

_DELIMITERS = ",;\t|"
Row = tuple[int, list[str]]


def read_table(path: Path, *columns: tuple[str, ...]) -> list[Row]:
    """Each row's line number and its cells in `columns`. A column is given as the headings that it may have.

    The header is the first line that names every column, and its delimiter is the file's.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
    lines = io.StringIO(text).readlines()
    for start, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            headings = [_heading(cell) for cell in line.split(delimiter)]
            if all(set(column) & set(headings) for column in columns):
                return _read_rows(path, _rows(path, lines, start, delimiter), columns)
    wanted = " and ".join(column[0] for column in columns)
    raise InputError(f"{path} needs a header row with the columns {wanted}, separated by commas or semicolons")


def same_name(name: str) -> str:
    """Equal for names that differ only in case, spacing or a closing mark."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".,;\0")


def one_spelling(name: str, spellings: dict[str, str], where: str) -> str:
    """Record `name` in `spellings`, and refuse it if it may be a mistyped copy of an earlier one."""
    name = unicodedata.normalize("NFC", name)
    earlier = spellings.setdefault(same_name(name), name)
    if unicodedata.normalize("NFC", earlier) != name:
        raise InputError(
            f"{where}: {name!r} and {earlier!r} differ only in case, spacing or a closing mark. "
            "Spell them alike if they are one class"
        )
    return earlier


def _read_rows(path: Path, rows: Iterator[Row], columns: tuple[tuple[str, ...], ...]) -> list[Row]:
    header = [_heading(cell) for cell in next(rows)[1]]
    places = [_place(path, header, column) for column in columns]
    table = []
    for line, cells in rows:
        cells += [""] * (len(header) - len(cells))
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line} has more cells than the header; put a name that holds a delimiter in quotes"
            )
        wanted = [cells[place] for place in places]
        if any(wanted) and list(map(_heading, cells)) != header:  # Joined files repeat their header.
            table.append((line, wanted))
    return table


def _rows(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, [_unescaped(cell.strip()) for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}") from error


def _place(path: Path, header: list[str], column: tuple[str, ...]) -> int:
    """A column's own name wins over its other headings."""
    found = [place for place, heading in enumerate(header) if heading == column[0]]
    found = found or [place for place, heading in enumerate(header) if heading in column]
    if len(found) != 1:
        headings = " and ".join(header[place] for place in found) or "none"
        raise InputError(f"{path} must have one {column[0]} column, and has {headings}")
    return found[0]


def _heading(cell: str) -> str:
    return "".join(filter(str.isalnum, cell.casefold()))


def _unescaped(cell: str) -> str:
    """Undo `files.write_csv`'s apostrophe, so that a corrected assignments.csv can serve as labels."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_STARTS) else cell
