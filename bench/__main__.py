"""Runs the benchmarks and writes results.json, results.md and results.png. Other options go to pytest."""

import argparse
import subprocess
import sys
from pathlib import Path

from bench.report import plot, tables
from comex_fast.files import read_json, write_json


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments, options = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "results.json"
    pytest = [sys.executable, "-m", "pytest", "-q", "--benchmark-quiet", f"--benchmark-json={path}"]
    status = subprocess.call([*pytest, str(Path(__file__).parent), *options])
    if path.exists() and path.stat().st_size:
        results = read_json(path)
        for entry in results["benchmarks"]:
            del entry["stats"]["data"]  # Every round's time; the quartiles say enough.
        write_json(path, results)
        text = tables(results)
        path.with_suffix(".md").write_text(text)
        plot(results, path.with_suffix(".png"))
        print(text)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
