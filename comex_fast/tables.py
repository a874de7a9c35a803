"""Tables as text. Columns after `text_columns` hold numbers, and are aligned right."""

from collections.abc import Sequence

from tabulate import tabulate


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    return _table(header, rows, text_columns, "pipe")


def latex_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    return _table(header, rows, text_columns, "latex_booktabs").replace("±", r"$\pm$")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int, style: str) -> str:
    sides = ["left" if column < text_columns else "right" for column in range(len(header))]
    return tabulate(rows, header, style, disable_numparse=True, colalign=sides if rows else None)
