"""`--recipe tuned` beside the frozen run, on piles drawn from a folder of classes.

python -m bench.tuning FOLDER KNOWN NEW             half of each known class is labelled, and no count is given
python -m bench.tuning FOLDER KNOWN NEW --variants  each method, answering by the survey and by its own heads
python -m bench.tuning FOLDER KNOWN NEW --times     whole runs from empty caches, and an epoch beside last-blocks
python -m bench.tuning DATA --table                 the piles of the survey's table, where the guard must prevent a loss
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, get_args

import numpy as np

import comex_fast
from bench.accuracy.piles import MOST_IN_A_CLASS, Classes, drawn_classes, table_rows
from comex_fast.io.csv_output import write_csv
from comex_fast.io.tables import markdown_table
from comex_fast.machine.process import keep_freed_memory
from comex_fast.methods import catalogue
from comex_fast.runs.folder import RunFolder
from comex_fast.training.loggers import read_log

Settings = dict[str, Any]
RUNS: dict[str, Settings] = {"frozen": {}, "tuned": {"recipe": "tuned"}}
VARIANTS: dict[str, Settings] = {
    f"{method}, {source}": {"recipe": "tuned", "method": method, "labels_from": source, "guard": False}
    for method in get_args(catalogue.Name)
    for source in ("survey", "heads")
}


def listed(classes: Classes, root: Path, seed: int) -> Settings:
    """Write the lists of a run's photos, and return its settings."""
    files = {"labelled": root / "labelled.csv", "unlabelled": root / "pile.csv"}
    for file, parts in zip(files.values(), zip(*classes, strict=True), strict=True):
        rows = [(str(path.absolute()), path.parent.name) for paths in parts for path in paths]
        write_csv(file, ["path", "label"], rows)
    return files | {"truth": files["unlabelled"], "held_out": 0.0, "seed": seed, "report": False}


def _halved(arguments: argparse.Namespace, seed: int) -> Classes:
    return drawn_classes(arguments.folder, arguments.known, arguments.new, seed, MOST_IN_A_CLASS)


def _outcomes(classes: Classes, seed: int, runs: dict[str, Settings]) -> list[tuple[float, int, bool]]:
    """Each run's accuracy, its count of new classes, and whether it has tuned the encoder."""
    with tempfile.TemporaryDirectory() as root:
        own, outcomes = listed(classes, Path(root), seed), []
        for name, settings in runs.items():
            metrics = _train(own | settings, Path(root, name))
            is_tuned = bool(RunFolder(Path(root, name)).read_config().architecture.token_views)
            outcomes.append((metrics["unlabelled"]["all"], metrics["novel_classes"], is_tuned))
    return outcomes


def accuracy_table(arguments: argparse.Namespace) -> str:
    runs = VARIANTS if arguments.variants else RUNS
    figures = [_outcomes(_halved(arguments, seed), seed, runs) for seed in arguments.seeds]
    rows = [
        [name, *(f"{mean:.1f}" for mean in own.mean(0)[:2]), ", ".join(f"{value:.1f}" for value in own[:, 0])]
        for name, own in zip(runs, np.swapaxes(figures, 0, 1), strict=True)
    ]
    return markdown_table(["Run", "Accuracy", "New classes found", "Each seed"], rows)


def guard_table(arguments: argparse.Namespace) -> str:
    """The first draws of each of the survey's rows, as many as there are seeds."""
    rows = []
    for row in table_rows(arguments.folder):
        if arguments.rows and not any(part in row.name for part in arguments.rows):
            continue
        seeds = row.reported[: len(arguments.seeds)]
        frozen, tuned = np.swapaxes([_outcomes(row.classes(seed), seed, RUNS) for seed in seeds], 0, 1)
        accuracies = (f"{own[:, 0].mean():.1f}" for own in (frozen, tuned))
        rows.append([row.name, *accuracies, f"{tuned[:, 2].sum():.0f} of {len(seeds)}"])
        print(*rows[-1], sep=" | ", file=sys.stderr)
    return markdown_table(["Known + new", "Frozen", "Tuned", "Draws that the guard let tune"], rows)


def times_table(arguments: argparse.Namespace) -> str:
    """The epochs are of the same batches, and leave out the first steps, which compile."""
    slow = {
        "recipe": "last-blocks",
        "tune_blocks": 1,
        "method": "simgcd",
        "as_in_gcd": True,
        "batch_size": 128,
        "base_share": 0.5,
    }
    rows = []
    for name, settings in (RUNS | {"last-blocks": slow | {"pretrain_epochs": 0, "epochs": 2}}).items():
        with tempfile.TemporaryDirectory() as root:
            own = listed(_halved(arguments, arguments.seeds[0]), Path(root), arguments.seeds[0])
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
    parser.add_argument("known", type=int, nargs="?")
    parser.add_argument("new", type=int, nargs="?")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--rows", nargs="+", help="with --table, only the rows whose names contain one of these")
    parser.add_argument("--variants", action="store_true")
    parser.add_argument("--times", action="store_true")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    if arguments.table != (arguments.new is None):
        parser.error("give either the numbers of known and new classes, or --table")
    keep_freed_memory()
    print((guard_table if arguments.table else times_table if arguments.times else accuracy_table)(arguments))


if __name__ == "__main__":
    main()
