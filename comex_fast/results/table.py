"""Metrics as text."""

from collections.abc import Sequence
from typing import Any

PROTOCOLS = {
    "unlabelled": "unlabelled images",
    "unlabelled_kmeans": "k-means, told the count",
    "task_aware": "task-aware",
    "task_agnostic": "task-agnostic",
    "task_agnostic_uncalibrated": "task-agnostic, uncalibrated",
    "task_agnostic_official": "task-agnostic, official way",
    "nmi": "NMI",
    "ari": "ARI",
    "kmeans": "k-means",
}


def results_rows(metrics: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each figure that the labels allowed."""
    rows = []
    for protocol, title in PROTOCOLS.items():
        if protocol == "task_agnostic_uncalibrated" and metrics[protocol] == metrics["task_agnostic"]:
            continue
        for index, (name, value) in enumerate(metrics.get(protocol, {}).items()):
            mean = metrics["mean_over_heads"].get(protocol, {}).get(name)
            rows.append(
                [title * (index == 0), name.replace("_", " "), f"{value:.1f}", "" if mean is None else f"{mean:.1f}"]
            )
    return ["Protocol", "Images", f"Head {metrics['head']} (%)", "Mean of heads (%)"], rows


def results_table(metrics: dict[str, Any]) -> str:
    header, rows = results_rows(metrics)
    return markdown_table(header, rows, text_columns=2) if rows else "There are no labels to score against."


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """A table that also reads well in a terminal. Columns after `text_columns` are numbers, aligned right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width if index < text_columns else "-" * (width - 1) + ":" for index, width in enumerate(widths)]
    lines = (
        [
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in (header, rule, *rows)
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
