"""A sweep's means and spreads, as Markdown, CSV and a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from comex_fast.evaluation.metrics_text import PROTOCOLS, shown_figures
from comex_fast.files import replacing, write_csv
from comex_fast.markdown import markdown_table

_COLUMNS = {
    "unlabelled.all": "Unlabelled: all",
    "unlabelled.old": "old",
    "unlabelled.new": "new",
    "unlabelled_kmeans.all": "k-means: all",
    "kmeans.novel_train": "k-means: novel train",
    "task_aware.novel_train": "Aware: novel train",
    "task_aware.novel_test": "novel test",
    "task_agnostic.base": "Agnostic: base",
    "task_agnostic.novel": "novel",
    "task_agnostic.all": "all",
    "task_agnostic_uncalibrated.all": "Uncalibrated: all",
    "task_agnostic_official.all": "Official way: all",
}
_PLOTTED = {
    "unlabelled.all": "unlabelled images, all",
    "task_aware.novel_train": "task-aware, novel train",
    "task_agnostic.all": "task-agnostic, all",
}


@dataclass(frozen=True)
class Row:
    name: str
    runs: list[dict[str, Any]]
    """Each seed's metrics."""
    published: dict[str, float]

    def spreads(self) -> dict[str, tuple[float, float | None]]:
        """Each metric's mean and sample standard deviation, which one seed does not have."""
        values = {
            f"{protocol}.{name}": [run[protocol][name] for run in self.runs]
            for protocol in PROTOCOLS
            for name in shown_figures(self.runs[0], protocol)
        }
        return {metric: (mean(seeds), stdev(seeds) if len(seeds) > 1 else None) for metric, seeds in values.items()}


def write_summary(rows: Sequence[Row], folder: Path) -> str:
    """Write summary.md, summary.csv and summary.png, and return the first."""
    columns = {metric: title for metric, title in _COLUMNS.items() if any(metric in row.spreads() for row in rows)}
    cells = [[row.name, *(_cell(row, metric) for metric in columns)] for row in rows]
    caption = f"Accuracy in percent: mean ± standard deviation over {len(rows[0].runs)} seeds."
    caption += " The paper's figures are in brackets." * any(row.published for row in rows)
    text = f"{markdown_table(['Variant', *columns.values()], cells)}\n\n{caption}\n"
    with replacing(folder / "summary.md", "w", encoding="utf-8") as file:
        file.write(text)
    write_csv(
        folder / "summary.csv",
        ["variant", "metric", "mean", "std", "seeds", "published"],
        (
            [row.name, metric, *spread, len(row.runs), row.published.get(metric)]
            for row in rows
            for metric, spread in row.spreads().items()
        ),
    )
    _plot(rows, folder / "summary.png")
    return text


def _cell(row: Row, metric: str) -> str:
    if metric not in row.spreads():
        return ""
    average, spread = row.spreads()[metric]
    paper = f" ({row.published[metric]})" if metric in row.published else ""
    return f"{average:.1f}" + ("" if spread is None else f" ± {spread:.1f}") + paper


def _plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.4 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for metric, label in _PLOTTED.items():
        if not any(metric in row.spreads() for row in rows):
            continue
        spreads = [row.spreads().get(metric, (float("nan"), None)) for row in rows]
        averages, errors = [average for average, _ in spreads], [spread or 0 for _, spread in spreads]
        axes.errorbar(averages, range(len(rows)), xerr=errors, fmt="o", capsize=3, label=label)
    axes.set_yticks(range(len(rows)), [row.name for row in rows], parse_math=False)
    axes.set(xlabel="Accuracy (%)", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    if axes.containers:
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
