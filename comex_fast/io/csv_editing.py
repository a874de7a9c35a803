"""Changes single cells of a CSV file that a user edits too. Its other rows and columns stay as they were typed."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path

from comex_fast.io.csv_input import Column, Sheet, stamp_heading
from comex_fast.io.csv_output import csv_line
from comex_fast.io.files import replacing


def edit_table(
    path: Path,
    key: Column,
    value: Column,
    changes: Mapping[str, str],
    same_key: Callable[[str], str],
    kept: Container[str] = (),
    stamp: int | None = None,
) -> None:
    """Set the `value` of each row whose `key` is in `changes`, and append the missing rows.

    A row whose value becomes blank goes, unless it holds something else or its key is among the `kept`.
    The header gets the `stamp`, if one is given.
    """
    sheet = Sheet.read(path, key, value) if path.exists() else Sheet.blank(path, key, value)
    key_place, value_place = sheet.places
    lines, missing = list(sheet.lines), dict(changes)

    def line_of(name: str, cells: list[str]) -> str:
        is_empty = not any(cell for place, cell in enumerate(cells) if place != key_place)
        return "" if is_empty and name not in kept else _line(sheet, cells)

    for first, last, cells in sheet.rows:
        if (name := same_key(cells[key_place])) in changes:
            missing.pop(name, None)
            cells[value_place] = changes[name]
            lines[first - 1 : last] = [line_of(name, cells)] + [""] * (last - first)
    for name, cell in missing.items():
        cells = [""] * len(sheet.header[2])
        cells[key_place], cells[value_place] = name, cell
        lines.append(line_of(name, cells))
    if stamp is not None and stamp != sheet.stamp:
        first, last, cells = sheet.header
        place = next(iter(sheet.stamps), max(len(own) for _, _, own in [sheet.header, *sheet.rows]))
        headings = [*cells[:place], *[""] * (place - len(cells)), stamp_heading(stamp), *cells[place + 1 :]]
        lines[first - 1 : last] = [csv_line(headings, sheet.delimiter)] + [""] * (last - first)
    if lines != sheet.lines:
        _write(path, sheet, lines)


def change_keys(path: Path, sheet: Sheet, keys: Mapping[int, str]) -> None:
    """Give the rows that start at these lines of the `sheet` another cell in its first column."""
    lines = list(sheet.lines)
    for first, last, cells in sheet.rows:
        if first in keys:
            cells[sheet.places[0]] = keys[first]
            lines[first - 1 : last] = [_line(sheet, cells)] + [""] * (last - first)
    _write(path, sheet, lines)


def _line(sheet: Sheet, cells: list[str]) -> str:
    """A stamp at the header's end adds no cell to a row."""
    own = cells[:-1] if len(cells) - 1 in sheet.stamps else cells
    return csv_line(own, sheet.delimiter, is_read_back=True)


def _write(path: Path, sheet: Sheet, lines: list[str]) -> None:
    encoding = "utf-8-sig" if sheet.has_mark else "utf-8"
    with replacing(path, "w", encoding=encoding, errors="backslashreplace", newline="") as file:
        file.writelines(line if line.endswith(("\n", "\r")) else line + "\r\n" for line in lines if line)
