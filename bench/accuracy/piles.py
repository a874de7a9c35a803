"""`Discoverer` alone, on piles drawn from folders of classes and on a synthetic one. `bench.photos` runs these."""

import multiprocessing
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import comex_fast
from bench.accuracy.albums import ALBUMS, Album
from comex_fast.evaluation.pile import seeded_kmeans, under_own_names
from comex_fast.io.tables import markdown_table

FOLDERS = {"caltech": "caltech/classes", "grocery": "grocery", "imagenet-mini": "imagenet-mini/train", "steel": "steel"}
_SPLITS = {
    "caltech": [(3, 10), (6, 7), (10, 40)],
    "grocery": [(3, 20), (20, 20), (10, 40)],
    "imagenet-mini": [(3, 10), (6, 7), (10, 0), (10, 26)],
    "steel": [(3, 3), (6, 0)],
}
MOST_IN_A_CLASS, _MOST_LABELLED = 200, 20
_CIFAR10_LABELLED = 400

Classes = list[tuple[list[Path], list[Path]]]
"""Each class's labelled and unlabelled pictures."""


class Pile(NamedTuple):
    features: np.ndarray
    given: np.ndarray
    truth: np.ndarray


def draw(folder: Path, known: int, new: int, seed: int) -> Pile:
    return _embedded(drawn_classes(folder, known, new, seed))


def drawn_classes(folder: Path, known: int, new: int, seed: int, most_labelled: int = _MOST_LABELLED) -> Classes:
    """Up to half of each known class is labelled, and the rest is in the pile."""
    rng, folders, classes = np.random.default_rng(seed), sorted(folder.absolute().glob("*/")), []
    for place, index in enumerate(rng.permutation(len(folders))[: known + new]):
        paths = rng.permutation(np.array(sorted(folders[index].iterdir())[:MOST_IN_A_CLASS])).tolist()
        count = min(most_labelled, len(paths) // 2) if place < known else 0
        classes.append((paths[:count], paths[count:]))
    return classes


def _album_classes(folder: Path, album: Album, seed: int) -> Classes:
    """The pictures that `bench.photos` gives a run for this choice."""
    return album.classes(folder, np.random.default_rng(seed))


def _cifar10_classes(folder: Path, rows: int, seed: int) -> Classes:
    """Five labelled classes, and a pile of the five others. Seed 0 has the benchmark's split."""
    classes = [sorted(each.iterdir()) for each in sorted(folder.glob("*/"))]
    if seed:
        classes = [classes[index] for index in np.random.default_rng(seed).permutation(len(classes))]
    known = [(paths[:_CIFAR10_LABELLED], list[Path]()) for paths in classes[:5]]
    return [*known, *(([], paths[: rows // 5]) for paths in classes[5:])]


def _embedded(classes: Classes) -> Pile:
    paths = [path for labelled, others in classes for path in labelled + others]
    truth = np.repeat(np.arange(len(classes)), [len(labelled + others) for labelled, others in classes])
    is_labelled = np.concatenate([np.arange(len(labelled + others)) < len(labelled) for labelled, others in classes])
    return Pile(comex_fast.embed(paths).numpy(), np.where(is_labelled, truth, -1), truth)


class Row(NamedTuple):
    """A kind of pile, with the seeds of the draws that are reported and of those that the survey is fitted to."""

    source: str
    name: str
    classes: Callable[[int], Classes]
    reported: Sequence[int] = range(4)
    fitted: Sequence[int] = range(100, 104)

    def draw(self, seed: int) -> Pile:
        return _embedded(self.classes(seed))


def table_rows(data: Path) -> list[Row]:
    """DATA has the folders of FOLDERS, cifar100/train and cifar10/train."""
    rows = [
        Row(source, f"{source} {known} + {new}", partial(drawn_classes, data / FOLDERS[source], known, new))
        for source, splits in _SPLITS.items()
        for known, new in splits
    ]
    for name in "usual", "tiny":
        album = partial(_album_classes, data / "cifar100/train", ALBUMS[name])
        rows.append(Row("CIFAR-100", f"CIFAR-100, {name} album", album, range(8, 14), range(4)))
    small, large = (partial(_cifar10_classes, data / "cifar10/train", size) for size in (2000, 20_000))
    rows.append(Row("CIFAR-10", "CIFAR-10 5 + 5, a pile of 2,000", small))
    return [*rows, Row("CIFAR-10", "CIFAR-10 5 + 5, a pile of 20,000", large, [0], [0])]


def accuracy_table(data: Path, seeds: Sequence[int] | None) -> str:
    rows = []
    for row in table_rows(data):
        figures = [_accuracies(row.draw(seed)) for seed in seeds or row.reported]
        rows.append([row.name, *(f"{value:.1f}" for value in np.mean(figures, 0))])
    return markdown_table(["Known + new", "Accuracy", "New classes found", "Given the count", "Seeded k-means"], rows)


def _accuracies(pile: Pile) -> list[float]:
    features, given, truth = pile
    is_free, known, new = given < 0, int(given.max()) + 1, int(truth.max() - given.max())
    estimated, told = (comex_fast.Discoverer(count).fit(features, given) for count in ("auto", new))
    units = estimated.centres_.space.place(torch.from_numpy(features)).numpy()
    baseline = seeded_kmeans(units[~is_free], given[~is_free], units[is_free], new, 0)
    first, *others = (
        under_own_names(answers, truth[is_free], known)["all"]
        for answers in (estimated.labels_[is_free], told.labels_[is_free], baseline)
    )
    return [first, estimated.num_novel_classes_, *others]


def strangers_table(data: Path, seeds: Sequence[int] | None) -> str:
    """On caltech: the AUROC of held-out photos against all other classes, and what goes when clutter joins the pile."""
    folder, clutter, rows = data / FOLDERS["caltech"], comex_fast.embed(data / "caltech/clutter").numpy(), []
    for known, new in (6, 7), (10, 15):
        piles = (draw(folder, known, 50 - known, seed) for seed in seeds or range(4))
        figures = [_strangers(pile, known + new, clutter) for pile in piles]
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
    accuracy = under_own_names(found.labels_[given < 0], truth[given < 0], 20)["all"]
    return [seconds, peak, accuracy, found.num_novel_classes_]
