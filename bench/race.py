"""The time to an accuracy on imagenet-mini: the official-style baseline with the paper's recipe, and then ours.

    python -m bench.race DATA --out FILE.json

Each side starts as a new process with empty caches, on the same cores and with the same precision and allocator. Its
clock runs until that process ends, so ours includes packing, compiling and the scoring of the test images.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from comex_fast.io.files import read_json, write_json
from comex_fast.io.tables import markdown_table

_BUDGET = 0.02


def official(data: Path, folder: Path, flags: list[str]) -> dict[str, Any]:
    seconds = _timed(
        folder, ["bench.baselines.official", data, "--out", folder / "score.json", *flags, "--cache-dir", folder]
    )
    return {"seconds": seconds} | read_json(folder / "score.json")


def ours(data: Path, folder: Path, flags: list[str]) -> dict[str, Any]:
    pack, run = folder / "imagenet-mini.pack", folder / "run"
    packing = _timed(folder, ["comex_fast", "pack", data, pack, "--pixels", "--size", 64])
    settings = ["--preset", "imagenet-mini", "--recipe", "fast", "--budget", _BUDGET, "--no-report", *flags]
    training = _timed(folder, ["comex_fast", *settings, "--data-dir", pack, "--out", run, "--cache-dir", folder])
    metrics = read_json(run / "metrics.json")
    return {
        "seconds": packing + training,
        "novel": metrics["task_aware"]["novel_train"],
        "packing_seconds": packing,
        "stages": read_json(run / "cost.json"),
    } | {name: read_json(run / "config.json")[name] for name in ("hardware", "precision", "compile")}


def _timed(folder: Path, module_and_arguments: list[Any]) -> float:
    cold = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, module_and_arguments)], env=os.environ | cold, check=True)
    return time.perf_counter() - began


def verdict(results: dict[str, Any]) -> str:
    theirs, own = results["official"], results["ours"]
    rows = [
        [side, f"{results[side]['seconds']:,.0f}", f"{results[side]['novel']:.1f}"] for side in ("official", "ours")
    ]
    ratio = f"Ours is {theirs['seconds'] / own['seconds']:.1f} times sooner."
    last = ratio if own["novel"] >= theirs["novel"] else "Ours did not reach the baseline's accuracy, so has no ratio."
    return f"{markdown_table(['Side', 'Seconds', 'Novel accuracy'], rows)}\n\n{last}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.race", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of imagenet-mini")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file for both sides' figures")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp16", "fp32"], default="auto")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    flags, results = ["--precision", arguments.precision, "--seed", str(arguments.seed)], {"seed": arguments.seed}
    write_json(arguments.out, results)  # A place that cannot be written fails now, and not after an hour.
    for side in official, ours:
        with tempfile.TemporaryDirectory() as folder:
            results[side.__name__] = side(arguments.data, Path(folder), flags)
        write_json(arguments.out, results)
    print(verdict(results))


if __name__ == "__main__":
    main()
