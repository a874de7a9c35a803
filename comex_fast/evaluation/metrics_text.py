"""Metrics as text."""

from typing import Any

from comex_fast.markdown import markdown_table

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
