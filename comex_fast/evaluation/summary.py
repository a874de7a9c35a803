"""A sweep's means and spreads, as Markdown, LaTeX, CSV and a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from comex_fast.evaluation.metrics_text import PROTOCOLS, shown_figures
from comex_fast.io.csv_output import write_csv
from comex_fast.io.files import check_replaceable, own_output, replacing
from comex_fast.io.tables import latex_table, markdown_table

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
_MADE_BY = {"method": "Method", "recipe": "Recipe", "labels_from": "Labels from"}
_FILES = ("summary.md", "summary.tex", "summary.csv", "runs.csv", "summary.png")
_PLOTTED = {
    "unlabelled.all": "unlabelled images, all",
    "task_aware.novel_train": "task-aware, novel train",
    "task_agnostic.all": "task-agnostic, all",
}


@dataclass(frozen=True)
class Row:
    name: str
    runs: dict[int, dict[str, Any]]
    """Each seed's metrics."""
    published: dict[str, float]

    @property
    def made_by(self) -> list[str]:
        return [next(iter(self.runs.values()))[name] for name in _MADE_BY]

    def spreads(self) -> dict[str, tuple[float, float | None]]:
        """Each metric's mean and sample standard deviation, which one seed does not have."""
        values = {
            f"{protocol}.{name}": [run[protocol][name] for run in self.runs.values() if name in run.get(protocol, {})]
            for protocol in PROTOCOLS
            for name in shown_figures(next(iter(self.runs.values())), protocol)
        }
        return {metric: (mean(seeds), stdev(seeds) if len(seeds) > 1 else None) for metric, seeds in values.items()}


class Summary(NamedTuple):
    table: str
    """summary.md"""
    runs: dict[str, dict[int, dict[str, Any]]]
    """The metrics, by variant and seed."""


def check_summary_place(folder: Path) -> None:
    for name in _FILES:
        check_replaceable(folder / name)


def write_summary(rows: Sequence[Row], folder: Path) -> Summary:
    columns = {metric: title for metric, title in _COLUMNS.items() if any(metric in row.spreads() for row in rows)}
    header = ["Variant", *_MADE_BY.values(), *columns.values()]
    cells = [[row.name, *row.made_by, *(_cell(row, metric) for metric in columns)] for row in rows]
    caption = f"Accuracy in percent: mean ± standard deviation over {len(rows[0].runs)} seeds."
    caption += " The paper's figures are in brackets." * any(row.published for row in rows)
    text = f"{markdown_table(header, cells, 1 + len(_MADE_BY))}\n\n{caption}\n"
    markdown, latex, means, each_run, plot = (folder / name for name in _FILES)
    for path, content in (markdown, text), (latex, _for_a_paper(rows, columns, caption)):
        with own_output(path), replacing(path, "w", encoding="utf-8") as file:
            file.write(content)
    with own_output(means):
        lines = (
            [row.name, metric, *spread, len(row.runs), row.published.get(metric), *row.made_by]
            for row in rows
            for metric, spread in row.spreads().items()
        )
        write_csv(means, ["variant", "metric", "mean", "std", "seeds", "published", *_MADE_BY], lines)
    with own_output(each_run):
        metrics = [metric.split(".") for metric in dict.fromkeys(metric for row in rows for metric in row.spreads())]
        lines = (
            [row.name, seed, *row.made_by, *(run.get(protocol, {}).get(name) for protocol, name in metrics)]
            for row in rows
            for seed, run in row.runs.items()
        )
        write_csv(each_run, ["variant", "seed", *_MADE_BY, *map(".".join, metrics)], lines)
    with own_output(plot):
        _plot(rows, plot)
    return Summary(text, {row.name: row.runs for row in rows})


def _for_a_paper(rows: Sequence[Row], columns: dict[str, str], caption: str) -> str:
    """What all rows share goes into the caption, and each column's best mean is bold."""
    facts = dict(zip(_MADE_BY.values(), zip(*(row.made_by for row in rows), strict=True), strict=True))
    caption += "".join(f" {title}: {own[0]}." for title, own in facts.items() if len(set(own)) == 1)
    texts = {title: own for title, own in facts.items() if len(set(own)) > 1}
    if [row.name for row in rows] != [f"method={method}" for method in texts.get("Method", ())]:
        texts = {"Variant": tuple(row.name for row in rows)} | texts
    figures = []
    for metric in columns:
        means = [row.spreads().get(metric, (-1, None))[0] for row in rows]
        marks = ["**" if own == max(means) > min(means) else "" for own in means]
        figures.append([mark + _cell(row, metric) + mark for row, mark in zip(rows, marks, strict=True)])
    lines = list(zip(*texts.values(), *figures, strict=True))
    return latex_table([*texts, *columns.values()], lines, len(texts), caption)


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
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=110)
