"""A run's metrics, and the baselines that stand beside them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from comex_fast.data.task import UNKNOWN
from comex_fast.evaluation.kmeans import kmeans_clusters
from comex_fast.evaluation.metrics import Metrics, matched, score
from comex_fast.evaluation.pile import named_answers, seeded_kmeans, under_one_match, under_own_names
from comex_fast.evaluation.protocols import ProtocolAnswers
from comex_fast.inference.predictor import Predictor
from comex_fast.methods.model import ModelWithHeads

_CLUSTERINGS = {"kmeans", "before_discovery", "final_kmeans"}


@dataclass(frozen=True)
class Labelled:
    """Images with their true classes."""

    features: Tensor
    labels: np.ndarray

    def take(self, chosen: np.ndarray) -> "Labelled":
        """By a mask. The usual one keeps every image, and then nothing is copied."""
        return self if chosen.all() else Labelled(self.features[chosen], self.labels[chosen])


def score_run(
    predictor: Predictor,
    pile: Labelled,
    on_pile: ProtocolAnswers,
    places: np.ndarray,
    test: Labelled,
    novel_names: list[str],
) -> Metrics:
    """The chosen head is scored by what the predictor answers. The mean over heads ignores the user's merges.

    `places` are the pile's assigned labels, and `novel_names` those of its true new classes.
    """
    config, model, head, num_base = predictor.config, predictor.model, predictor.head, predictor.naming.num_base
    on_test = ProtocolAnswers.of(model, test.features, config)
    named_pile, named_test = on_pile.named(predictor, pile.features), on_test.named(predictor, test.features)
    metrics = score(named_pile, pile.labels, named_test, test.labels, num_base, head)
    if isinstance(model, ModelWithHeads):
        metrics["mean_over_heads"] = score(on_pile, pile.labels, on_test, test.labels, num_base, head)[
            "mean_over_heads"
        ]
        metrics["head_losses"] = model.head_losses.tolist()
    if config.is_open and (is_scored := pile.labels != UNKNOWN).any():
        scored, names = (places[is_scored], pile.labels[is_scored], num_base), predictor.naming.labels
        true_names = names[:num_base] + novel_names
        # The truth may have other words for the classes than the user has, and then those are matched.
        named = {place: own for place, own in named_answers(names, true_names).items() if own < len(true_names)}
        metrics["unlabelled"], metrics["unlabelled_matched"] = under_own_names(*scored, named), under_one_match(*scored)
    return metrics


def without_novel_classes(metrics: Metrics) -> Metrics:
    """For a run that has found none. Its one empty cluster would otherwise be matched with the largest true class."""

    def zeroed(scores: Metrics) -> Metrics:
        aware = {name: 0.0 if name.startswith("novel") else own for name, own in scores.get("task_aware", {}).items()}
        return {name: own for name, own in scores.items() if name != "task_agnostic_official"} | {"task_aware": aware}

    means = {"mean_over_heads": zeroed(metrics["mean_over_heads"])} if "mean_over_heads" in metrics else {}
    return zeroed(metrics) | means | {name: {} for name in metrics.keys() & _CLUSTERINGS}


def score_baselines(predictor: Predictor, base: Labelled, pile: Labelled, earlier: dict[str, np.ndarray]) -> Metrics:
    """`earlier` are clusterings of the pile from training, by the names kmeans, first_clusters and survey."""
    config, num_base, seed = predictor.config, predictor.naming.num_base, predictor.config.schedule.seed
    is_scored, is_novel = pile.labels != UNKNOWN, pile.labels >= num_base
    if not is_scored.any():
        return {"kmeans": {}}

    def on_novel(clusters: np.ndarray) -> float:
        return 100 * matched(clusters[is_novel], pile.labels[is_novel]) / int(is_novel.sum())

    metrics: Metrics = {"kmeans": {}}
    if is_novel.any():
        before = {name: on_novel(earlier[name]) for name in ("kmeans", "first_clusters") if name in earlier}
        if "kmeans" in before:
            metrics["kmeans"] = {"novel_train": before["kmeans"]}
        final = on_novel(kmeans_clusters(pile.features.to(predictor.model.device), config.data.classes.novel, seed))
        if config.architecture.frozen_views:
            metrics["kmeans"] = {"novel_train": final}
        else:
            metrics["final_kmeans"] = {"novel_train": final}
            metrics["before_discovery"] = {"novel_train": max(before.values())} if before else {}
    if config.is_open:
        count = len(np.unique(pile.labels[is_scored]))
        others = {"survey": earlier["survey"]} if "survey" in earlier else {}
        others |= {
            "seeded_kmeans": _seeded(predictor, base, pile),
            "kmeans": kmeans_clusters(pile.features.to(predictor.model.device), count, seed),
        }
        for name, clusters in others.items():
            scored = under_one_match if name == "kmeans" else under_own_names  # Plain k-means knows no class.
            metrics[f"unlabelled_{name}"] = scored(clusters[is_scored], pile.labels[is_scored], num_base)
    return metrics


def _seeded(predictor: Predictor, base: Labelled, pile: Labelled) -> np.ndarray:
    """It is told the true count, and it works in the survey's own space."""
    assert predictor.recognition is not None
    count = len(np.unique(pile.labels[pile.labels >= predictor.naming.num_base]))
    features = torch.cat([base.features, pile.features]).to(predictor.model.device)
    rows = predictor.recognition.familiarity.space.place(features).cpu()
    base_rows, pile_rows = rows.split([len(base.labels), len(pile.labels)])
    return seeded_kmeans(base_rows.numpy(), base.labels, pile_rows.numpy(), count, predictor.config.schedule.seed)
