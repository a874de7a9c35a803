"""The report's plots, as data URLs. No name is drawn into one: names stay text in the page."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

from comex_fast.report.thumbnails import colour, data_url, letters

_MOST_LETTERED = 40


def loss_curves(log: Sequence[dict[str, Any]], phase: str) -> str:
    axes, records = _axes(3), [record for record in log if record["phase"] == phase]
    steps = [record["step"] for record in records]
    axes.plot(steps, [record["loss"] for record in records], ".-", color="black", label="total")
    if phase == "discovery":
        heads = np.array([record["head_losses"] for record in records]).T
        for head, losses in enumerate(heads):
            axes.plot(steps, losses, color=colour(head), linewidth=1, label=f"head {head}")
        axes.legend(frameon=False, fontsize=8, ncols=2)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set(xlabel="Step", ylabel="Loss")
    return _rendered(axes)


def tsne(vectors: np.ndarray, places: np.ndarray) -> str:
    """Points in their label's colour, with each label's letters at its median."""
    axes, rng = _axes(4), np.random.default_rng(0)
    # After a collapse the rows are equal, and t-SNE cannot start from a spread of zero.
    vectors = vectors + rng.normal(scale=1e-4, size=vectors.shape).astype(np.float32)
    perplexity = min(30, max(1, (len(vectors) - 1) / 3))
    points = TSNE(perplexity=perplexity, max_iter=400, angle=0.8, random_state=0).fit_transform(vectors)
    axes.scatter(points[:, 0], points[:, 1], s=9, c=[colour(place) for place in places.tolist()], linewidths=0)
    if len(present := np.unique(places)) <= _MOST_LETTERED:
        for place in present:
            box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "alpha": 0.8, "linewidth": 0}
            across, up = np.median(points[places == place], 0)
            axes.text(across, up, letters(place), ha="center", va="center", bbox=box)
    axes.set(xticks=[], yticks=[])
    return _rendered(axes)


def heat_map(shares: np.ndarray) -> str:
    axes = _axes(5)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="Answer", ylabel="True class")
    return _rendered(axes)


def _axes(height: float) -> Axes:
    return Figure(figsize=(5, height), layout="constrained").subplots()


def _rendered(axes: Axes) -> str:
    content, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(content, format="png", dpi=130, metadata={"Software": None})
    return data_url(content, "png")
