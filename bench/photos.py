"""Accuracy, time and memory of `train --labelled --unlabelled`, on folders cut from CIFAR-100. Linux only.

python -m bench.photos CIFAR100/train    each run is a new process with an empty cache; other options go to `train`
python -m bench.photos DATA --table      the survey alone, on the data sets in DATA
python -m bench.photos --scale           the survey's time and memory on 10,000 and 100,000 rows
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from bench.accuracy.albums import ALBUMS, Album
from comex_fast.io.files import read_json
from comex_fast.io.tables import markdown_table

COLUMNS = ["Choice", "Images", "Held out", "Old", "New", "All", "Survey", "k-means", "Count", "Seconds", "Peak MB"]


def cut(source: Path, root: Path, album: Album, choice: int) -> None:
    """Write known/ and pile/, from the classes that `choice` draws."""
    rng = np.random.default_rng(choice)
    for labelled, unlabelled in album.classes(source, rng):
        for path in labelled + unlabelled:
            target = root / ("known" if path in labelled else "pile") / path.parent.name
            target.mkdir(parents=True, exist_ok=True)
            with Image.open(path) as image:
                for copy in range(album.copies):
                    left, top = rng.integers(5, size=2).tolist()
                    crop = image.crop((left, top, left + 28, top + 28)) if copy else image
                    crop.save(target / f"{rng.bytes(8).hex()}.png")


def measure(root: Path, options: list[str]) -> list[float]:
    places = {"labelled": "known", "unlabelled": "pile", "truth": "pile", "out": "run", "cache-dir": "cache"}
    command = [sys.executable, "-m", "comex_fast", *(f"--{flag}={root / name}" for flag, name in places.items())]
    began = time.perf_counter()
    with (root / "output.txt").open("w") as output:
        process = subprocess.Popen([*command, *options], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit((root / "output.txt").read_text())
    seconds, metrics = time.perf_counter() - began, read_json(root / "run/metrics.json")
    return [
        len(list(root.glob("*/*/*.png"))),
        metrics["task_agnostic"]["base"],
        *(metrics["unlabelled"][part] for part in ("old", "new", "all")),
        metrics["unlabelled_survey"]["all"],
        metrics["unlabelled_kmeans"]["all"],
        metrics["novel_classes"],
        seconds,
        usage.ru_maxrss / 1000,
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.photos", description=__doc__, allow_abbrev=False)
    parser.add_argument("source", type=Path, nargs="?")
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--scale", action="store_true")
    parser.add_argument("--album", choices=ALBUMS, default="usual")
    parser.add_argument("--choices", type=int, nargs="+", help="seeds that draw the classes")
    arguments, options = parser.parse_known_args()
    if not (arguments.scale or (arguments.source and arguments.source.is_dir())):
        parser.error("give a folder of images, or --scale")
    if arguments.scale or arguments.table:
        from bench.accuracy import piles  # It loads torch, which would count towards the memory of the albums' runs.

        if options:
            parser.error(f"{options[0]} is an option of `train`, which this does not run")
        if arguments.scale:
            print(piles.scale_table())
        else:
            for table in piles.accuracy_table, piles.strangers_table:
                print(table(arguments.source, arguments.choices), end="\n\n", flush=True)
        return
    rows = {}
    for choice in arguments.choices or range(8):
        with tempfile.TemporaryDirectory() as root:
            cut(arguments.source, Path(root), ALBUMS[arguments.album], choice)
            rows[str(choice)] = measure(Path(root), options)
    rows["Mean"] = np.mean(list(rows.values()), 0).tolist()
    print(markdown_table(COLUMNS, [[name, *(f"{round(value, 1):g}" for value in row)] for name, row in rows.items()]))


if __name__ == "__main__":
    main()
