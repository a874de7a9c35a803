"""Fills the report's template."""

from collections.abc import Callable
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from sklearn.metrics import adjusted_rand_score
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.data.images import Images
from comex_fast.data.pictures import SMALLEST_SIDE, Unreadable
from comex_fast.discovery.matching import best_pairs, count_pairs
from comex_fast.evaluation.metrics_text import results_rows
from comex_fast.files import replacing
from comex_fast.inference.predictor import Predictor
from comex_fast.review import figures
from comex_fast.review.findings import Findings, Labelled
from comex_fast.review.groups import describe_groups

_MOST_GALLERIES = 200
_MOST_POINTS = 1000
_MOST_TABLE_CLASSES = 30


def write_report(path: Path, findings: Findings) -> None:
    predictor, naming = findings.predictor, findings.predictor.naming
    places, confidences = findings.assigned
    units, known = _units(predictor, findings.features, findings.known)
    groups = describe_groups(units, places, confidences, findings.head_clusters, known, len(naming.labels))
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template("template.html").render(
        title=path.absolute().parent.name,
        config=predictor.config,
        naming=naming,
        findings=findings,
        groups=groups,
        most_galleries=_MOST_GALLERIES,
        confidences=confidences,
        thumbnail=_thumbnails(findings.pile),
        colour=figures.colour,
        letters=figures.letters,
        agreement=_agreement(findings.head_clusters[:, places >= naming.num_base]),
        results=results_rows(findings.metrics),
        count_curve=figures.count_curve(findings.survey) if findings.survey and len(findings.survey.counts) else None,
        curves={
            phase: figures.loss_curves(findings.log, phase)
            for phase in dict.fromkeys(record["phase"] for record in findings.log)
        },
        maps=_maps(findings, units, places),
        confusions={caption: _confusion(findings, images) for caption, images in findings.scored.items()},
    )
    with replacing(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(page)


@torch.no_grad()
def _units(predictor: Predictor, features: Tensor, known: Labelled) -> tuple[np.ndarray, np.ndarray]:
    """The pile's features and the known classes' centres, as centred unit vectors."""
    model = predictor.model
    pile, base = (normalize(model.whitening(part.to(model.device)).cpu()) for part in (features, known.features))
    mean, labels = (pile.mean(0) + base.mean(0)) / 2, torch.from_numpy(known.labels)
    centres = torch.zeros(predictor.naming.num_base, base.shape[1]).index_add_(0, labels, base - mean)
    return normalize(pile.sub_(mean)).numpy(), normalize(centres).numpy()


def _thumbnails(pile: Images) -> Callable[[int], str]:
    def thumbnail(row: int) -> str:
        try:
            return figures.thumbnail(pile.read(row, SMALLEST_SIDE))
        except Unreadable:  # Its features came from the cache, or it went missing during the run.
            return "data:,"

    return thumbnail


def _agreement(clusters: np.ndarray) -> float | None:
    pairs = [adjusted_rand_score(*pair) for pair in combinations(clusters, 2)]
    return float(np.mean(pairs)) if pairs and clusters.size else None


@torch.no_grad()
def _maps(findings: Findings, units: np.ndarray, places: np.ndarray) -> dict[str, str]:
    if (places >= 0).sum() < 4 or units.shape[1] < 2:
        return {}
    rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(places >= 0))[:_MOST_POINTS])
    predictor = findings.predictor
    logarithms = predictor(findings.features[rows].to(predictor.model.device)).clamp(min=1e-6).log().cpu().numpy()
    vectors = {"features": units[rows]} | ({"outputs": logarithms} if logarithms.shape[1] > 1 else {})
    return {name: figures.tsne(points, places[rows]) for name, points in vectors.items()}


def _confusion(findings: Findings, images: Labelled) -> dict[str, Any]:
    """Rows are true classes. Columns are labels, with the novel ones ordered to match the rows."""
    naming = findings.predictor.naming
    base, shape = naming.num_base, (len(findings.class_names), len(naming.labels))
    counts = count_pairs(images.labels, findings.predictor.choose(images.features)[1].numpy(), shape)
    matches = (base + best_pairs(counts[base:, base:])[1]).tolist()
    order = list(dict.fromkeys([*range(base), *matches, *range(len(naming.labels))]))
    rows = np.flatnonzero(counts.sum(1))
    counts = counts[np.ix_(rows, order)]
    if max(counts.shape) > _MOST_TABLE_CLASSES:
        return {"picture": figures.heat_map(counts / counts.sum(1, keepdims=True))}
    names = [findings.class_names[row] for row in rows]
    return {
        "columns": [naming.labels[place] for place in order],
        "rows": list(zip(names, counts.tolist(), strict=True)),
    }
