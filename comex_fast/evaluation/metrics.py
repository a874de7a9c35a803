"""The evaluation protocols, in percent. `docs/method.md` defines them."""

from typing import Any

import numpy as np
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from comex_fast.data.task import UNKNOWN
from comex_fast.discovery.matching import is_matched
from comex_fast.evaluation.protocols import ProtocolAnswers

Metrics = dict[str, Any]


def matched(clusters: np.ndarray, labels: np.ndarray) -> int:
    """The number of images that the best one-to-one map from clusters to classes gets right."""
    return int(is_matched(clusters, labels).sum())


def score(
    train: ProtocolAnswers,
    train_labels: np.ndarray,
    test: ProtocolAnswers,
    test_labels: np.ndarray,
    num_base: int,
    head: int,
) -> Metrics:
    """Every protocol for the chosen head and as the mean over heads. `train` covers the pile."""
    is_novel = train_labels >= num_base
    counts = {
        "novel_train": int(is_novel.sum()),
        "base_unlabelled": int(((train_labels != UNKNOWN) & ~is_novel).sum()),
        "novel_test": int((test_labels >= num_base).sum()),
        "base_test": int((test_labels < num_base).sum()),
    }
    train, train_labels = train.take(is_novel), train_labels[is_novel]
    heads = [
        _score_head(train, train_labels, test, test_labels, num_base, index) for index in range(len(train.agnostic))
    ]
    means = {
        protocol: {name: float(np.mean([scores[protocol][name] for scores in heads])) for name in values}
        for protocol, values in heads[0].items()
    }
    return heads[head] | {"images": counts} | ({} if test.summed is None else {"head": head, "mean_over_heads": means})


def _score_head(
    train: ProtocolAnswers,
    train_labels: np.ndarray,
    test: ProtocolAnswers,
    test_labels: np.ndarray,
    num_base: int,
    head: int,
) -> Metrics:
    is_base = test_labels < num_base
    base, base_labels = test.take(is_base), test_labels[is_base]
    novel, novel_labels = test.take(~is_base), test_labels[~is_base]

    def overall(base_answers: np.ndarray, novel_right: int) -> dict[str, float]:
        base_right = int((base_answers == base_labels).sum())
        return _percentages(
            base=(base_right, len(base_labels)),
            novel=(novel_right, len(novel_labels)),
            all=(base_right + novel_right, len(test_labels)),
        )

    def agnostic(base_answers: np.ndarray, novel_answers: np.ndarray) -> dict[str, float]:
        called_novel = novel_answers >= num_base  # A novel image that is called a base class is an error.
        return overall(base_answers, matched(novel_answers[called_novel], novel_labels[called_novel]))

    clusterings = {
        "novel_train": (train.as_novel[head], train_labels),
        "novel_test": (novel.as_novel[head], novel_labels),
    }
    clusterings = {name: pair for name, pair in clusterings.items() if len(pair[1])}
    of_heads = {}
    if base.summed is not None and novel.summed is not None:
        assert base.official_if_base is not None and novel.official_if_novel is not None
        of_heads["task_agnostic_uncalibrated"] = agnostic(base.summed[head], novel.summed[head])
        novel_right = matched(novel.official_if_novel[head], novel_labels)
        of_heads["task_agnostic_official"] = overall(base.official_if_base[head], novel_right)
    return {
        "task_aware": _percentages(
            **{name: (matched(*pair), len(pair[1])) for name, pair in clusterings.items()},
            base_test=(int((base.as_base[head] == base_labels).sum()), len(base_labels)),
        ),
        "task_agnostic": agnostic(base.agnostic[head], novel.agnostic[head]),
        **of_heads,
        "nmi": {name: 100 * float(normalized_mutual_info_score(*pair)) for name, pair in clusterings.items()},
        "ari": {name: 100 * float(adjusted_rand_score(*pair)) for name, pair in clusterings.items()},
    }


def _percentages(**counts: tuple[int, int]) -> dict[str, float]:
    """From the images that were right and the images in all. A set with no images has no figure."""
    return {name: 100 * right / total for name, (right, total) in counts.items() if total}
