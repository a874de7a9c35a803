"""Fills the report's template."""

import copy
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from sklearn.metrics import adjusted_rand_score
from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.config import Config
from comex_fast.data.decoding.pictures import Unreadable
from comex_fast.data.task import UNKNOWN
from comex_fast.discovery.matching import best_pairs, count_pairs
from comex_fast.evaluation.metrics_text import made_by, results_rows
from comex_fast.evaluation.scoring import Labelled
from comex_fast.inference.predictor import Predictor
from comex_fast.io.files import replacing
from comex_fast.report.findings import Findings
from comex_fast.report.groups import describe_groups
from comex_fast.report.thumbnails import colour, letters, thumbnail
from comex_fast.report.trust import trust_in

_MOST_GALLERIES = 200
_MOST_POINTS = 1000
_MOST_TABLE_CLASSES = 30
_TEMPLATES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)


def write_report(path: Path, findings: Findings, *, with_plots: bool) -> None:
    """The plots take a few seconds. People send this page on, so it names no place on their disk."""
    predictor, naming, places = findings.predictor, findings.predictor.naming, findings.places
    units, known = _units(predictor, findings.features, findings.known)
    groups = describe_groups(units, places, findings.confidences, findings.head_clusters, known, len(naming.labels))
    is_scored = findings.truth != UNKNOWN
    answered = {
        "test images": (findings.test.labels, predictor.places_by_rule(findings.test.features)),
        "unlabelled images": (findings.truth[is_scored & (places >= 0)], places[is_scored & (places >= 0)]),
    }
    page = _TEMPLATES.get_template("template.html").render(
        title=path.absolute().parent.name,
        config=predictor.config,
        encoder=_encoder_name(predictor.config),
        made_by=made_by(findings.metrics),
        naming=naming,
        findings=findings,
        groups=groups,
        trust=trust_in(findings) if predictor.config.data.labelled else None,
        most_galleries=_MOST_GALLERIES,
        thumbnail=lambda row: _thumbnail(findings, row),
        shown_path=lambda row: _from_top(findings.paths[row], predictor.config),
        colour=colour,
        letters=letters,
        agreement=_agreement(findings.head_clusters[:, places >= naming.num_base]),
        results=results_rows(findings.metrics),
        with_plots=with_plots,
        curves=_curves(findings.log) if with_plots else {},
        maps=_maps(findings, units) if with_plots else {},
        confusions={caption: _confusion(findings, *pair) for caption, pair in answered.items() if len(pair[0])},
    )
    with replacing(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(page)


def _from_top(path: str, config: Config) -> str:
    """From the top of the folder that the user gave. Of a photo from elsewhere, only the file's name."""
    own = Path(path)
    for given in filter(None, (config.data.unlabelled, config.data.data_dir)):
        if own.is_relative_to(top := Path(given).expanduser().absolute()):
            return own.relative_to(top).as_posix()
    return own.name if own.is_absolute() else path


def _encoder_name(config: Config) -> str:
    """A name on a hub has one slash, and is no folder here."""
    name = config.architecture.encoder
    is_folder = name.count("/") > 1 or name.startswith(("/", "~", ".")) or Path(name).exists()
    return Path(name).name if is_folder else name


@torch.no_grad()
def _units(predictor: Predictor, features: Tensor, known: Labelled) -> tuple[np.ndarray, np.ndarray]:
    """The pile's features and the known classes' centres, as centred unit vectors."""
    whitening = copy.deepcopy(predictor.model.whitening).cpu()
    pile, base = (normalize(whitening(part)) for part in (features, known.features))
    mean, labels = (pile.mean(0) + base.mean(0)) / 2, torch.from_numpy(known.labels)
    centres = torch.zeros(predictor.naming.num_base, base.shape[1]).index_add_(0, labels, base - mean)
    return normalize(pile.sub_(mean)).numpy(), normalize(centres).numpy()


def _thumbnail(findings: Findings, row: int) -> str:
    try:
        return thumbnail(findings.read(findings.paths[row]))
    except Unreadable:  # It has moved since its features were stored.
        return "data:,"


def _curves(log: list[dict[str, Any]]) -> dict[str, str]:
    from comex_fast.report.figures import loss_curves

    return {phase: loss_curves(log, phase) for phase in dict.fromkeys(record["phase"] for record in log)}


def _agreement(clusters: np.ndarray) -> float | None:
    pairs = [adjusted_rand_score(*pair) for pair in combinations(clusters, 2)]
    return float(np.mean(pairs)) if pairs and clusters.size else None


@torch.no_grad()
def _maps(findings: Findings, units: np.ndarray) -> dict[str, str]:
    """The outputs are drawn only where heads give them."""
    from comex_fast.report.figures import tsne

    places, predictor = findings.places, findings.predictor
    if (places >= 0).sum() < 4 or units.shape[1] < 2:
        return {}
    rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(places >= 0))[:_MOST_POINTS])
    vectors = {"features": units[rows]}
    if predictor.config.has_heads and len(predictor.naming.labels) > 1:
        probabilities = predictor.by_rule(findings.features[rows].to(predictor.model.device))[:, :-1]
        vectors["outputs"] = probabilities.clamp(min=1e-6).log().cpu().numpy()
    return {name: tsne(points, places[rows]) for name, points in vectors.items()}


def _confusion(findings: Findings, truth: np.ndarray, places: np.ndarray) -> dict[str, Any]:
    """Rows are true classes. Columns are labels, with the novel ones ordered to match the rows."""
    naming = findings.predictor.naming
    base, shape = naming.num_base, (max(len(findings.class_names), truth.max() + 1), len(naming.labels))
    counts = count_pairs(truth, places, shape)
    matches = (base + best_pairs(counts[base:, base:])[1]).tolist()
    order = list(dict.fromkeys([*range(base), *matches, *range(len(naming.labels))]))
    rows = np.flatnonzero(counts.sum(1))
    counts = counts[np.ix_(rows, order)]
    if max(counts.shape) > _MOST_TABLE_CLASSES:
        from comex_fast.report.figures import heat_map

        return {"picture": heat_map(counts / counts.sum(1, keepdims=True))}
    names = [findings.class_names[row] if row < len(findings.class_names) else f"class {row}" for row in rows]
    return {
        "columns": [naming.labels[place] for place in order],
        "rows": list(zip(names, counts.tolist(), strict=True)),
    }
