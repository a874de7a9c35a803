"""Metrics as text."""

from typing import Any

from comex_fast.io.tables import markdown_table

PROTOCOLS = {
    "unseen": "unseen images",
    "unseen_matched": "the same, with any names matched",
    "unlabelled": "unlabelled images",
    "unlabelled_matched": "the same, with any names matched",
    "unlabelled_survey": "the survey alone",
    "unlabelled_seeded_kmeans": "seeded k-means, told the count",
    "unlabelled_kmeans": "k-means, told the count",
    "task_aware": "task-aware",
    "task_agnostic": "task-agnostic",
    "task_agnostic_uncalibrated": "task-agnostic, uncalibrated",
    "task_agnostic_official": "task-agnostic, official way",
    "nmi": "NMI",
    "ari": "ARI",
    "kmeans": "k-means",
    "before_discovery": "best clustering before discovery",
    "final_kmeans": "k-means on the final features",
}


# The sets of images that a figure covers, by its name, with the words for them.
_SETS = {
    "novel_train": ("novel train", ["novel_train"]),
    "novel_test": ("novel test", ["novel_test"]),
    "base_test": ("base test", ["base_test"]),
    "base": ("base test", ["base_test"]),
    "novel": ("novel test", ["novel_test"]),
    "all": ("all test", ["base_test", "novel_test"]),
}
_PILE_SETS = {
    "all": ("all", ["base_unlabelled", "novel_train"]),
    "old": ("old", ["base_unlabelled"]),
    "new": ("new", ["novel_train"]),
}


def results_rows(metrics: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each figure that the labels allowed. Each says which images it covers, and how many."""
    rows = []
    for protocol, title in PROTOCOLS.items():
        plain = protocol.removesuffix("_uncalibrated").removesuffix("_matched")
        if plain != protocol and metrics.get(protocol) == metrics.get(plain):
            continue
        for index, (name, value) in enumerate(shown_figures(metrics, protocol).items()):
            words, sets = (_PILE_SETS if protocol.startswith(("unlabelled", "unseen")) else _SETS)[name]
            if "images" in metrics:
                words += f" ({sum(metrics['images'][each] for each in sets):,})"
            mean = metrics.get("mean_over_heads", {}).get(protocol, {}).get(name)
            rows.append(["" if index else title, words, f"{value:.1f}", "" if mean is None else f"{mean:.1f}"])
    if "head" not in metrics:
        return ["Protocol", "Images", "Accuracy (%)"], [row[:-1] for row in rows]
    return ["Protocol", "Images", f"Head {metrics['head']} (%)", "Mean of heads (%)"], rows


def shown_figures(metrics: dict[str, Any], protocol: str) -> dict[str, float]:
    """Where the test images are all base or all novel, a figure for "all" would claim more than it covers."""
    figures = metrics.get(protocol, {})
    is_partial = protocol.startswith("task_agnostic") and not {"base", "novel"} <= figures.keys()
    return {name: value for name, value in figures.items() if not (is_partial and name == "all")}


def results_table(metrics: dict[str, Any]) -> str:
    header, rows = results_rows(metrics)
    table = markdown_table(header, rows, text_columns=2) if rows else "There are no labels to score against."
    return f"{table}\n\n{made_by(metrics)}." if "labels_from" in metrics else table


def made_by(metrics: dict[str, Any]) -> str:
    return f"Method {metrics['method']}, recipe {metrics['recipe']}, labels from the {metrics['labels_from']}"
