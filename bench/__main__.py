"""Runs the benchmarks and writes results.json, results.md and results.png. Other options go to pytest."""

import argparse
import subprocess
import sys
from pathlib import Path

from bench import null_gpu, records
from bench.timed.report import groups, plot, tables
from comex_fast.io.files import read_json, write_json

_NOTHING_SELECTED = 5


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--record", action="store_true", help="also update bench/results/ and the docs' tables")
    arguments, options = parser.parse_known_args()
    if arguments.record and null_gpu.is_active():
        parser.error("the null GPU gives no result to record")
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "results.json"
    pytest = [sys.executable, "-m", "pytest", "-q", "--benchmark-quiet", f"--benchmark-json={path}"]
    path.unlink(missing_ok=True)  # An earlier run's must not pass for this one's.
    status = subprocess.call([*pytest, str(Path(__file__).parent), *options])
    if status == _NOTHING_SELECTED:
        parser.error(f"no benchmark matches {' '.join(options)}")
    if path.exists() and path.stat().st_size and (results := read_json(path))["benchmarks"]:
        for entry in results["benchmarks"]:
            del entry["stats"]["data"]  # Every round's time; the quartiles say enough.
        write_json(path, results)
        text = tables(results)
        path.with_suffix(".md").write_text(text)
        plot(results, path.with_suffix(".png"))
        print(text)
        if arguments.record and status == 0:
            records.record(results["machine_info"], groups(results))
            records.PAGE.write_text(records.current_page())
    return status


if __name__ == "__main__":
    raise SystemExit(main())
