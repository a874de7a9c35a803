"""`Discoverer` alone, on piles drawn from folders of classes and on a synthetic one. `bench.photos` runs these."""

import multiprocessing
import resource
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import comex_fast
from comex_fast.discovery.space import denoised
from comex_fast.evaluation.pile import seeded_kmeans, with_known_labels_fixed
from comex_fast.tables import markdown_table

FOLDERS = {"caltech": "caltech/classes", "grocery": "grocery", "imagenet-mini": "imagenet-mini/train"}
SPLITS = [
    *(("caltech", 6, 7), ("caltech", 10, 40), ("grocery", 20, 20), ("grocery", 10, 40)),
    *(("imagenet-mini", 6, 7), ("imagenet-mini", 10, 0), ("imagenet-mini", 10, 26)),
]
_MOST_IN_A_CLASS, _MOST_LABELLED = 200, 20


class Pile(NamedTuple):
    features: np.ndarray
    given: np.ndarray
    truth: np.ndarray


@cache
def _class_features(folder: Path) -> list[np.ndarray]:
    classes = [sorted(each.iterdir())[:_MOST_IN_A_CLASS] for each in sorted(folder.glob("*/"))]
    features = comex_fast.embed([path for paths in classes for path in paths]).numpy()
    return np.split(features, np.cumsum([len(paths) for paths in classes])[:-1])


def draw(folder: Path, known: int, new: int, seed: int) -> Pile:
    """Up to half of each known class is labelled, and the rest is in the pile."""
    rng, classes = np.random.default_rng(seed), _class_features(folder)
    chosen = [rng.permutation(classes[index]) for index in rng.permutation(len(classes))[: known + new]]
    truth = np.repeat(np.arange(len(chosen)), [len(rows) for rows in chosen])
    is_early = np.concatenate([np.arange(len(rows)) < min(_MOST_LABELLED, len(rows) // 2) for rows in chosen])
    return Pile(np.concatenate(chosen), np.where(is_early & (truth < known), truth, -1), truth)


def accuracy_table(data: Path, seeds: Sequence[int]) -> str:
    rows = []
    for name, known, new in SPLITS:
        figures = [_accuracies(draw(data / FOLDERS[name], known, new, seed), known, new) for seed in seeds]
        rows.append([f"{name} {known} + {new}", *(f"{value:.1f}" for value in np.mean(figures, 0))])
    return markdown_table(["Known + new", "Accuracy", "New classes found", "Given the count", "Seeded k-means"], rows)


def _accuracies(pile: Pile, known: int, new: int) -> list[float]:
    features, given, truth = pile
    is_free = given < 0
    estimated, told = (comex_fast.Discoverer(count).fit(features, given) for count in ("auto", new))
    units = denoised(estimated.centres_.space.place(torch.from_numpy(features))).numpy()
    baseline = seeded_kmeans(units[~is_free], given[~is_free], units[is_free], new, 0)
    first, *others = (
        with_known_labels_fixed(answers, truth[is_free], known)
        for answers in (estimated.labels_[is_free], told.labels_[is_free], baseline)
    )
    return [first, estimated.num_novel_classes_, *others]


def strangers_table(data: Path, seeds: Sequence[int]) -> str:
    """On caltech: the AUROC of held-out photos against all other classes, and what goes when clutter joins the pile."""
    folder, clutter, rows = data / FOLDERS["caltech"], comex_fast.embed(data / "caltech/clutter").numpy(), []
    for known, new in (6, 7), (10, 15):
        figures = [_strangers(draw(folder, known, 50 - known, seed), known + new, clutter) for seed in seeds]
        rows.append([f"caltech {known} + {new}", *(f"{value:.3f}" for value in np.mean(figures, 0))])
    return markdown_table(["Known + new", "AUROC", "Clutter set aside", "Other photos set aside"], rows)


def _strangers(pile: Pile, seen_classes: int, clutter: np.ndarray) -> list[float]:
    features, given, truth = pile
    is_seen = truth < seen_classes
    is_fitted = is_seen & ((given >= 0) | (np.arange(len(truth)) % 4 > 0))
    scores = comex_fast.Discoverer().fit(features[is_fitted], given[is_fitted]).score_samples(features[~is_fitted])
    with_clutter = np.concatenate([clutter, features[is_seen]]), np.append([-1] * len(clutter), given[is_seen])
    of_clutter, of_others = np.split(comex_fast.Discoverer().fit_predict(*with_clutter) < 0, [len(clutter)])
    return [roc_auc_score(is_seen[~is_fitted], scores), of_clutter.mean(), of_others[given[is_seen] < 0].mean()]


def scale_table(sizes: Sequence[int] = (10_000, 100_000)) -> str:
    rows = []
    for size in sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append([f"{size:,}", *(f"{value:,.0f}" for value in pool.submit(_at_scale, size).result())])
    return markdown_table(["Rows", "Seconds", "Peak MB", "Accuracy", "New classes found"], rows)


def _at_scale(rows: int) -> list[Any]:
    """20 known and 80 new Gaussian classes in 384 dimensions, whose sizes differ tenfold."""
    rng, shares = np.random.default_rng(0), np.geomspace(1, 10, 100)
    truth = rng.choice(100, rows, p=rng.permutation(shares / shares.sum()))
    features = rng.standard_normal((rows, 384), np.float32)
    features += rng.standard_normal((100, 384), np.float32)[truth]
    given = np.where((truth < 20) & (rng.random(rows) < 0.3), truth, -1)
    began = time.perf_counter()
    found = comex_fast.Discoverer().fit(features, given)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    accuracy = with_known_labels_fixed(found.labels_[given < 0], truth[given < 0], 20)
    return [seconds, peak, accuracy, found.num_novel_classes_]
