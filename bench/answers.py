"""How far a user's answers bring a pile, and how long the user waits. Linux only.

python -m bench.answers DATA [--plot FILE.png]   a simulated user answers from the true labels
python -m bench.answers DATA --moves             the harm that true corrections do, in twenty random orders
python -m bench.answers --times                  `refine` on 2,500 photos, and the page on 20,000
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.cluster.hierarchy import fcluster, ward

import comex_fast
from bench.accuracy.piles import FOLDERS, draw
from comex_fast.data.images import Images
from comex_fast.inference.naming import Classes
from comex_fast.io.tables import markdown_table
from comex_fast.review import actions
from comex_fast.review.questions import Question, next_questions
from comex_fast.review.sorting import Photos, Sorting
from comex_fast.runs.journal import Changes
from comex_fast.runs.pile import Pile

SPLITS = [("grocery", 10, 40), ("caltech", 10, 40), ("imagenet-mini", 10, 26)]
MOVE_SPLITS, _ORDERS = [("grocery", 5, 11), ("caltech", 6, 7)], 20
COUNTS = [10, 25, 50, 75, 100, 150]
WAYS = ["The product's questions", "Ward medoids", "Random photos"]


def surveyed(features: np.ndarray, given: np.ndarray) -> Sorting:
    """Before any answer. A photo's path and digest are its row."""
    found, numbers = comex_fast.Discoverer().fit(features, given), np.arange(len(given))
    images = Images(list(map(str, numbers)), np.zeros((len(given), 2)), numbers, numbers)
    pile = Pile.of(images, torch.from_numpy(features), found.labels_, known=given)
    classes = Classes([str(label) for label in range(given.max() + 1)], max(1, found.num_novel_classes_))
    return Sorting(Photos(pile), classes, Changes())


def accuracies(features: np.ndarray, given: np.ndarray, truth: np.ndarray, seed: int) -> np.ndarray:
    """[ways, counts]: the percentage of the pile that has its true name. An unnamed cluster counts as wrong."""
    sorting = surveyed(features, given)
    units, rng = sorting.photos.units.numpy(), np.random.default_rng(seed)
    return 100 * np.array([_asked(sorting, truth), _medoids(units, given, truth), _random(units, given, truth, rng)])


def _asked(sorting: Sorting, truth: np.ndarray) -> list[float]:
    """A yes or a no counts as one answer, as a name does."""
    shares = []
    for count in range(1, COUNTS[-1] + 1):
        for question in next_questions(sorting, 1):
            sorting = _answered(sorting, question, truth)
        if count in COUNTS:
            shares.append(_is_right(sorting, truth)[sorting.is_free].mean())
    return shares


def _answered(sorting: Sorting, question: Question, truth: np.ndarray) -> Sorting:
    first, *second = (str(truth[int(path)]) for path in question.paths)
    reply = first if question.kind == "what" else [first] == second
    cluster = question.labels[0] if question.names_cluster else None
    return sorting.after(actions.answer(sorting, list(map(int, question.paths)), cluster, reply))


def _is_right(sorting: Sorting, truth: np.ndarray) -> np.ndarray:
    return np.array(sorting.labels)[sorting.places] == truth.astype(str)


def named(sorting: Sorting, truth: np.ndarray) -> Sorting:
    """Once the questions have named every cluster."""
    while (questions := next_questions(sorting, 1)) and questions[0].names_cluster:
        sorting = _answered(sorting, questions[0], truth)
    return sorting


def harms(sorting: Sorting, truth: np.ndarray, order: int) -> list[int]:
    """The user corrects a random wrong photo until none is left. For each move, the right photos that it made wrong."""
    rng, counts = np.random.default_rng(order), []
    while not (was_right := _is_right(sorting, truth)).all():
        row = int(rng.choice(np.flatnonzero(~was_right)))
        sorting = sorting.after(actions.label_photos(sorting, {row: str(truth[row])}))
        counts.append(int((was_right & ~_is_right(sorting, truth)).sum()))
    return counts


def moves_table(data: Path, seeds: Sequence[int]) -> str:
    rows = []
    for name, known, new in MOVE_SPLITS:
        piles = [draw(data / FOLDERS[name], known, new, seed) for seed in seeds]
        starts = [(named(surveyed(features, given), truth), truth) for features, given, truth in piles]
        sittings = [harms(*start, order) for start in starts for order in range(_ORDERS)]
        wrong, moves = np.mean([(~_is_right(*start)).sum() for start in starts]), np.mean(list(map(len, sittings)))
        worst = max(max(sitting, default=0) for sitting in sittings)
        rows.append([f"{name} {known} + {new}", f"{wrong:.0f}", f"{moves:.0f}", str(worst)])
    return markdown_table(["Known + new", "Wrong photos", "Moves to mend them", "Most harmed by a move"], rows)


def _medoids(units: np.ndarray, given: np.ndarray, truth: np.ndarray) -> list[float]:
    """Each of Ward's clusters takes the label of its most central photo."""
    units, truth = units[given < 0], truth[given < 0]
    tree, shares = ward(units), []
    for count in COUNTS:
        clusters, right = fcluster(tree, count, "maxclust"), 0
        for cluster in np.unique(clusters):
            rows, labels = units[clusters == cluster], truth[clusters == cluster]
            right += (labels == labels[(rows @ rows.sum(0)).argmax()]).sum()
        shares.append(right / len(truth))
    return shares


def _random(units: np.ndarray, given: np.ndarray, truth: np.ndarray, rng: np.random.Generator) -> list[float]:
    """Each photo takes the label of the nearest labelled or answered one."""
    pile, shares = rng.permutation(np.flatnonzero(given < 0)), []
    for count in COUNTS:
        labelled = np.concatenate([np.flatnonzero(given >= 0), pile[:count]])
        shares.append((truth[labelled[(units[pile] @ units[labelled].T).argmax(1)]] == truth[pile]).mean())
    return shares


def curves(data: Path, seeds: Sequence[int]) -> dict[str, np.ndarray]:
    return {
        f"{name} {known} + {new}": np.mean(
            [accuracies(*draw(data / FOLDERS[name], known, new, seed), seed) for seed in seeds], 0
        )
        for name, known, new in SPLITS
    }


def plot(results: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure((10, 3.2), layout="constrained")
    for axes, (title, ways) in zip(figure.subplots(1, len(results), sharey=True), results.items(), strict=True):
        for way, shares in zip(WAYS, ways, strict=True):
            axes.plot(COUNTS, shares, ".-", label=way)
        axes.set(title=title, xlabel="Answers", ylim=(0, 100))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Photos with their true name (%)")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.answers", description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--choices", type=int, nargs="+", default=range(4), help="seeds that draw the classes")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--moves", action="store_true")
    parser.add_argument("--times", action="store_true")
    arguments = parser.parse_args()
    if arguments.times:
        from bench.accuracy.waiting import times_table

        print(times_table())
        return
    if not (arguments.data and arguments.data.is_dir()):
        parser.error("give the folder of the data sets, or --times")
    if arguments.moves:
        print(moves_table(arguments.data, arguments.choices))
        return
    results = curves(arguments.data, arguments.choices)
    rows = [
        [title, way, *(f"{share:.1f}" for share in shares)]
        for title, ways in results.items()
        for way, shares in zip(WAYS, ways, strict=True)
    ]
    print(markdown_table(["Known + new", "Answers to", *map(str, COUNTS)], rows, text_columns=2))
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
