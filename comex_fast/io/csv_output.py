"""Writes CSV files in which a user's text stays text, whichever delimiter a spreadsheet splits at."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from comex_fast.io.files import replacing

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
_FORMULA = r"'*[=+\-@\t\r]"
_MONTHS = "january february march april may june july august september october november december"
_MONTH = "|".join(f"{month}|{month[:3]}" for month in _MONTHS.split()) + "|sept"
# It would save these back in its own spelling, such as 7 for 007 and a date for 1-2. A plain whole number survives.
_VALUE = rf"'*(?:true|false|(?!(?:0|[1-9]\d{{0,10}})$)(?=.*\d)(?:[\d\s.,:/%$€£()+\-et]|[ap]m|{_MONTH})+)$"
_STARTS_FORMULA, _BEFORE_INNER_FORMULA = re.compile(_FORMULA), re.compile(rf"(?<=[;\t])(?={_FORMULA})")
_NEEDS_QUOTES = re.compile(r'[,;\t|"\r\n]')


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(csv_line(header))
        file.writelines(map(csv_line, rows))


def csv_line(cells: Sequence[Any], delimiter: str = ",", *, is_read_back: bool = False) -> str:
    """The `csv` module quotes only its own delimiter. `is_read_back` protects text from being saved as a value, too."""

    def written(place: int, cell: Any) -> str:
        if not isinstance(cell, str):
            return "" if cell is None else str(cell)
        if _STARTS_FORMULA.match(cell) or (is_read_back and looks_like_value(cell)):
            cell = f"'{cell}"
        if not _NEEDS_QUOTES.search(cell):
            return cell
        if place:  # A reader with another delimiter heeds only the quotes that open a line.
            cell = _BEFORE_INNER_FORMULA.sub("'", cell)
        return '"' + cell.replace('"', '""') + '"'

    return delimiter.join(written(place, cell) for place, cell in enumerate(cells)) + "\r\n"


def looks_like_value(cell: str) -> bool:
    return bool(re.match(_VALUE, cell, re.IGNORECASE))


def unescaped(place: int, cell: str) -> str:
    """Without the apostrophes that `csv_line` adds."""
    if place:
        cell = re.sub(rf"(?<=[;\t])'(?={_FORMULA})", "", cell)
    is_escaped = cell.startswith("'") and (_STARTS_FORMULA.match(cell) or looks_like_value(cell))
    return cell[1:] if is_escaped else cell
