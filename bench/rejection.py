"""What `predict` rejects with no flag: new photos of a run's own classes, photos of other classes, and clutter.

python -m bench.rejection DATA
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import comex_fast
from bench.accuracy.piles import FOLDERS
from comex_fast.io.csv_output import write_csv
from comex_fast.io.tables import markdown_table

SPLITS = [("caltech", 6, 7), ("caltech", 10, 15), ("grocery", 20, 20)]
_KEPT_BACK, _MOST_LABELLED = 4, 20


def shares(data: Path, name: str, known: int, new: int, seed: int, threshold: float | None) -> list[float]:
    """A quarter of each of the run's classes is kept from it. The photos are encoded once, for the feature store."""
    rng, folders = np.random.default_rng(seed), sorted((data / FOLDERS[name]).absolute().glob("*/"))
    labelled, pile, own, others = [], [], [], []
    for place, index in enumerate(rng.permutation(len(folders))):
        paths = rng.permutation(list(map(str, sorted(folders[index].iterdir())))).tolist()
        if place >= known + new:
            others += paths
            continue
        own += paths[::_KEPT_BACK]
        del paths[::_KEPT_BACK]
        count = min(_MOST_LABELLED, len(paths) // 2) * (place < known)
        labelled += [(path, folders[index].name) for path in paths[:count]]
        pile += [(path,) for path in paths[count:]]
    with tempfile.TemporaryDirectory() as root:
        write_csv(Path(root, "labelled.csv"), ["path", "label"], labelled)
        write_csv(Path(root, "pile.csv"), ["path"], pile)
        files = {"labelled": f"{root}/labelled.csv", "unlabelled": f"{root}/pile.csv", "out": f"{root}/run"}
        comex_fast.train(comex_fast.preset(None, **files, report=False))
        predictor = comex_fast.load(files["out"]).predictor

    def rejected(features: torch.Tensor) -> float:
        answers = predictor.ranked_answers(features, 1, reject_unfamiliar=threshold)
        return 100 * float(np.mean([answer.kind == "rejected" for (answer,) in answers]))

    return [rejected(comex_fast.embed(pictures)) for pictures in (own, others, data / "caltech/clutter")]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.rejection", description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("--choices", type=int, nargs="+", default=range(4), help="seeds that draw the classes")
    parser.add_argument("--reject-unfamiliar", type=float)
    arguments, rows = parser.parse_args(), []
    for split in SPLITS:
        draws = [shares(arguments.data, *split, seed, arguments.reject_unfamiliar) for seed in arguments.choices]
        figures = (f"{np.mean(own):.1f} ({min(own):.0f} to {max(own):.0f})" for own in np.transpose(draws))
        rows.append(["{} {} + {}".format(*split), *figures])
    print(markdown_table(["Known + new", "Own classes", "Other classes", "Clutter"], rows))


if __name__ == "__main__":
    main()
