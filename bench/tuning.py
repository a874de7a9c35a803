"""`--recipe tuned` beside the frozen run, on piles drawn from a folder of classes.

python -m bench.tuning FOLDER KNOWN NEW             half of each known class is labelled, and no count is given
python -m bench.tuning FOLDER KNOWN NEW --variants  also each method, answering by the survey and by its own heads
python -m bench.tuning FOLDER KNOWN NEW --times     whole runs from empty caches, and an epoch beside last-blocks
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import comex_fast
from comex_fast.csv_output import write_csv
from comex_fast.machine.process import keep_freed_memory
from comex_fast.presets import METHODS
from comex_fast.tables import markdown_table
from comex_fast.training.loggers import read_log

Settings = dict[str, Any]
RUNS: dict[str, Settings] = {"frozen": {}, "tuned": {"recipe": "tuned"}}
VARIANTS: dict[str, Settings] = {
    f"{method}, {source}": {"recipe": "tuned", "method": method, "labels_from": source, "guard": False}
    for method in METHODS
    for source in ("survey", "heads")
}


def split(folder: Path, root: Path, known: int, new: int, seed: int, most_labelled: int | None = None) -> Settings:
    """Write the lists of a run's photos, and return its settings."""
    rng, classes, labelled, pile = np.random.default_rng(seed), sorted(folder.absolute().glob("*/")), [], []
    for place, index in enumerate(rng.permutation(len(classes))[: known + new]):
        rows = [
            (str(path), classes[index].name) for path in rng.permutation(np.array(sorted(classes[index].iterdir())))
        ]
        count = min(len(rows) // 2, most_labelled or len(rows)) * (place < known)
        labelled += rows[:count]
        pile += rows[count:]
    write_csv(root / "labelled.csv", ["path", "label"], labelled)
    write_csv(root / "pile.csv", ["path", "label"], pile)
    files = {"labelled": root / "labelled.csv", "unlabelled": root / "pile.csv", "truth": root / "pile.csv"}
    return files | {"held_out": 0.0, "seed": seed, "report": False}


def accuracy_table(arguments: argparse.Namespace) -> str:
    runs, figures = RUNS | (VARIANTS if arguments.variants else {}), []
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as root:
            own = split(arguments.folder, Path(root), arguments.known, arguments.new, seed, arguments.most_labelled)
            results = [_train(own | settings, Path(root, name)) for name, settings in runs.items()]
        figures.append([(metrics["unlabelled"]["all"], metrics["novel_classes"]) for metrics in results])
    rows = [
        [name, *(f"{mean:.1f}" for mean in own.mean(0)), ", ".join(f"{value:.1f}" for value in own[:, 0])]
        for name, own in zip(runs, np.swapaxes(figures, 0, 1), strict=True)
    ]
    return markdown_table(["Run", "Accuracy", "New classes found", "Each seed"], rows)


def times_table(arguments: argparse.Namespace) -> str:
    """The epochs are of the same batches, and leave out the first steps, which compile."""
    slow = {"recipe": "last-blocks", "tune_blocks": 1, "method": "simgcd", "batch_size": 128, "base_share": 0.5}
    rows = []
    for name, settings in (RUNS | {"last-blocks": slow | {"pretrain_epochs": 0, "epochs": 2}}).items():
        with tempfile.TemporaryDirectory() as root:
            own = split(arguments.folder, Path(root), arguments.known, arguments.new, arguments.seeds[0])
            began = time.perf_counter()
            _train(own | settings | {"cache_dir": root}, Path(root, "run"))
            seconds, log = time.perf_counter() - began, read_log(Path(root, "run/log.jsonl"))
        rate = f"{np.median([record['images_per_second'] for record in log[1:]]):,.1f}" if log else ""
        rows.append([name, "" if name == "last-blocks" else f"{seconds:.0f}", rate])
    return markdown_table(["Run", "Whole run (s)", "Training (images/s)"], rows)


def _train(settings: Settings, out: Path) -> dict[str, Any]:
    return comex_fast.train(comex_fast.preset(**settings, out=out))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.tuning", description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("known", type=int)
    parser.add_argument("new", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--most-labelled", type=int, help="of each known class")
    parser.add_argument("--variants", action="store_true")
    parser.add_argument("--times", action="store_true")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    keep_freed_memory()
    print((times_table if arguments.times else accuracy_table)(arguments))


if __name__ == "__main__":
    main()
