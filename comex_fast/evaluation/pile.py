"""The protocol of generalized category discovery, and its baseline, on a pile with known classes."""

from collections.abc import Mapping

import numpy as np
from scipy.sparse import csr_array
from sklearn.metrics import euclidean_distances
from sklearn.preprocessing import normalize

from comex_fast.discovery.matching import is_matched
from comex_fast.inference.naming import is_cluster_name
from comex_fast.io.csv_input import same_name

_KMEANS_STARTS = 3
_KMEANS_ROUNDS = 50
_TRIALS = 6
_NOISE_LEVEL = 2.0


def under_one_match(answers: np.ndarray, labels: np.ndarray, num_base: int) -> dict[str, float]:
    """The field's score, for which any answer may stand for any one class."""
    return _percent_right(answers, labels, num_base, {})


def under_own_names(
    answers: np.ndarray, labels: np.ndarray, num_base: int, named: Mapping[int, int] = {}
) -> dict[str, float]:
    """A user's score. A known class's answer means that class, and so does one that is `named`. The rest is matched."""
    return _percent_right(answers, labels, num_base, {**named} | {number: number for number in range(num_base)})


def named_answers(answer_names: list[str], class_names: list[str]) -> dict[int, int]:
    """For each answer that has a name, the class of that name, or a number that no class has."""
    numbers = {same_name(name): number for number, name in enumerate(class_names)}
    named = ((place, name) for place, name in enumerate(answer_names) if not is_cluster_name(name))
    return {place: numbers.get(same_name(name), len(class_names)) for place, name in named}


def _percent_right(answers: np.ndarray, labels: np.ndarray, num_base: int, fixed: dict[int, int]) -> dict[str, float]:
    """Among all images, those of old classes and those of new ones. An answer of -1 is wrong."""
    right = np.array([fixed.get(answer) for answer in answers.tolist()]) == labels
    is_open = (answers >= 0) & ~np.isin(answers, list(fixed)) & ~np.isin(labels, list(fixed.values()))
    right[is_open] = is_matched(answers[is_open], labels[is_open])
    parts = {"all": right, "old": right[labels < num_base], "new": right[labels >= num_base]}
    return {name: 100 * int(part.sum()) / len(part) for name, part in parts.items() if len(part)}


def seeded_kmeans(base: np.ndarray, base_labels: np.ndarray, pile: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The pile's clusters by k-means on unit rows. The labelled ones stay in their classes, and `count` are new."""
    base, pile = np.split(_denoised(normalize(np.concatenate([base, pile]))), [len(base)])
    classes = int(base_labels.max()) + 1
    count = min(count, len(pile))
    known_sums = np.zeros((classes + count, base.shape[1]))
    np.add.at(known_sums, base_labels, base)
    known_sizes, runs = np.bincount(base_labels, minlength=classes + count), []
    known_centres, rng = known_sums[:classes] / known_sizes[:classes, None], np.random.default_rng(seed)
    for _ in range(_KMEANS_STARTS):
        runs.append(_lloyd(pile, _with_new_centres(known_centres, pile, count, rng), known_sums, known_sizes))
    return max(runs, key=lambda run: run[0])[1]


def _denoised(units: np.ndarray) -> np.ndarray:
    """With the weak axes damped. In a whitened space they are mostly noise, which costs k-means ten points or more."""
    variances, axes = np.linalg.eigh(units.T @ units)
    return normalize(units @ (axes * variances / (variances + _NOISE_LEVEL * variances.mean() + 1e-12)))


def _with_new_centres(centres: np.ndarray, pile: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Greedy k-means++, which scikit-learn cannot start from given centres."""
    distances = euclidean_distances(pile, centres, squared=True).min(1) + 1e-12
    for _ in range(count):
        trials = pile[rng.choice(len(pile), _TRIALS, p=distances / distances.sum())]
        outcomes = np.minimum(distances, euclidean_distances(trials, pile, squared=True) + 1e-12)
        best = outcomes.sum(1).argmin()
        centres, distances = np.vstack([centres, trials[best]]), outcomes[best]
    return centres


def _lloyd(
    pile: np.ndarray, centres: np.ndarray, known_sums: np.ndarray, known_sizes: np.ndarray
) -> tuple[float, np.ndarray]:
    """The sum of squares that the final centres explain, and the pile's clusters."""
    clusters = np.full(len(pile), -1)
    for _ in range(_KMEANS_ROUNDS):
        before, clusters = clusters, (pile @ centres.T - (centres**2).sum(1) / 2).argmax(1)
        members = csr_array((np.ones(len(pile)), (clusters, np.arange(len(pile)))), (len(centres), len(pile)))
        sizes = known_sizes + members.sum(1)
        centres = np.where(sizes[:, None] > 0, (known_sums + members @ pile) / sizes.clip(1)[:, None], centres)
        if (clusters == before).all():
            break
    return float(sizes @ (centres**2).sum(1)), clusters
