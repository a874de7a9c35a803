"""Tables as text. Columns after `text_columns` hold numbers, and are aligned right."""

import re
from collections.abc import Sequence

from tabulate import LATEX_ESCAPE_RULES, tabulate


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    return _table(header, rows, text_columns, "pipe")


def latex_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int, caption: str) -> str:
    """A float for a paper with the booktabs package. Text between two asterisks is set in bold."""
    body = re.sub(r"\*\*(.+?)\*\*", r"\\textbf{\1}", _table(header, rows, text_columns, "latex_booktabs"))
    caption = "".join(LATEX_ESCAPE_RULES.get(letter, letter) for letter in caption)
    return f"\\begin{{table*}}\n\\centering\n\\small\n\\caption{{{caption}}}\n{body}\n\\end{{table*}}\n".replace(
        "±", r"$\pm$"
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int, style: str) -> str:
    sides = ["left" if column < text_columns else "right" for column in range(len(header))]
    return tabulate(rows, header, style, disable_numparse=True, colalign=sides if rows else None)
