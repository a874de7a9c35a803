"""Changes single cells of a CSV file that a user edits too. Its other rows and columns stay as they were typed."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path

from comex_fast.csv_input import Column, Sheet
from comex_fast.csv_output import csv_line
from comex_fast.files import replacing


def edit_table(
    path: Path,
    key: Column,
    value: Column,
    changes: Mapping[str, str],
    same_key: Callable[[str], str],
    kept: Container[str] = (),
) -> None:
    """Set the `value` of each row whose `key` is in `changes`, and append the missing rows.

    A row whose value becomes blank goes, unless it holds something else or its key is among the `kept`.
    """
    sheet = Sheet.read(path, key, value) if path.exists() else Sheet.blank(path, key, value)
    key_place, value_place = sheet.places
    lines, missing = list(sheet.lines), dict(changes)

    def line_of(name: str, cells: list[str]) -> str:
        is_empty = not any(cell for place, cell in enumerate(cells) if place != key_place)
        return "" if is_empty and name not in kept else csv_line(cells, sheet.delimiter, is_read_back=True)

    for first, last, cells in sheet.rows:
        if (name := same_key(cells[key_place])) in changes:
            missing.pop(name, None)
            cells[value_place] = changes[name]
            lines[first - 1 : last] = [line_of(name, cells)] + [""] * (last - first)
    for name, cell in missing.items():
        cells = [""] * sheet.width
        cells[key_place], cells[value_place] = name, cell
        lines.append(line_of(name, cells))

    encoding = "utf-8-sig" if sheet.has_mark else "utf-8"
    with replacing(path, "w", encoding=encoding, errors="backslashreplace", newline="") as file:
        file.writelines(line if line.endswith(("\n", "\r")) else line + "\r\n" for line in lines if line)
