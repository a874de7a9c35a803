"""Everything to run on a GPU, in stages of under eight minutes each, the most wanted first.

Each part of a stage is a process with a time limit, and is added to bench/results/<hardware>.json as it ends. So the
stages can be run one at a time, and whatever has finished is kept.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench import null_gpu, records
from bench.records import RESULTS
from bench.timed.measure import DEVICE, ON_GPU
from bench.timed.report import groups
from bench.timed.stages import NAMES, Inputs, Part, parts_of
from comex_fast.io.files import read_json, write_json
from comex_fast.machine.runtime import hardware_name, unusable_card
from comex_fast.runs.provenance import package_versions

ROOT = Path(__file__).parent.parent
_GRACE_SECONDS = 15


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--out", type=Path, help="the file to add the results to")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit of each stage")
    parser.add_argument("--jpegs", type=Path, help="a folder of full-size photos, to time the loaders too")
    parser.add_argument("--cifar10", type=Path, help="CIFAR-10's folder, to train with the fast recipe")
    parser.add_argument("--null", action="store_true", help="rehearse on the null GPU, which gives no result")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(NAMES):
        parser.error(f"there is no stage {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    for folder in filter(None, (arguments.jpegs, arguments.cifar10)):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if arguments.null and (reason := null_gpu.why_unavailable()):
        parser.error(f"the null GPU cannot run: {reason}")

    if not (arguments.null or ON_GPU):
        parser.error(unusable_card() or "there is no GPU; --null rehearses the stages without one")

    hardware = "Null GPU" if arguments.null else hardware_name(DEVICE)
    is_null, slug = hardware.startswith("Null"), records.slug(hardware)
    out = arguments.out or (ROOT / "runs" if is_null else RESULTS) / f"{slug}.json"
    if is_null and out.resolve().is_relative_to(RESULTS.resolve()):
        parser.error("the null GPU gives no result, so its file must not go to bench/results")
    record = read_json(out) if out.exists() else {"hardware": hardware}
    if record.get("hardware") != hardware:
        parser.error(f"{out} holds the results of other hardware")
    record["is_result"] = not is_null
    out.parent.mkdir(parents=True, exist_ok=True)

    statuses = []
    with tempfile.TemporaryDirectory() as scratch:
        jpegs, cifar10 = (folder and folder.absolute() for folder in (arguments.jpegs, arguments.cifar10))
        inputs = Inputs(Path(scratch), jpegs, cifar10, ROOT / "runs" / f"cifar10-on-{slug}", is_null)
        for stage in arguments.stages or NAMES:
            statuses += run_stage(stage, inputs, 60 * arguments.minutes, record, out, arguments.null)
    print(f"Written to {out}")
    return int(any(status != "passed" for status in statuses))


def run_stage(
    stage: str, inputs: Inputs, seconds: float, record: dict[str, Any], out: Path, on_null: bool
) -> list[str]:
    """Replace the stage's entry in `record`, and write that to `out` after each part. Returns the parts' statuses."""
    parts = parts_of(stage, inputs)
    if isinstance(parts, str):
        print(f"{stage:<36}skipped: {parts}")
        return []
    deadline, outcomes = time.monotonic() + seconds, dict[str, Any]()
    record.setdefault("stages", {})[stage] = {"versions": package_versions(), "parts": outcomes}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        running = {pool.submit(run_part, part, deadline, on_null, len(parts) > 1): name for name, part in parts.items()}
        for future in as_completed(running):
            outcome = outcomes[running[future]] = future.result()
            print(
                f"{stage + ': ' + running[future]:<36}{outcome['status']:<11}{outcome['seconds']:>6.0f} s", flush=True
            )
            write_json(out, record)
    return [outcome["status"] for outcome in outcomes.values()]


def run_part(part: Part, deadline: float, on_null: bool, shares_the_cores: bool) -> dict[str, Any]:
    began = time.monotonic()
    if deadline <= began:
        return {"status": "timed out", "seconds": 0}
    environment = null_gpu.environment(part.needs_values) if on_null else dict(os.environ)
    if shares_the_cores:
        environment["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *part.arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
        try:
            status = "passed" if process.wait(deadline - began) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            process.send_signal(signal.SIGINT)  # pytest and the trainer then save what has finished.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()
            process.wait()
        output.seek(0)
        outcome: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - began, 1)}
        if status != "passed" or not part.result:
            outcome["output"] = output.read()[-6000:].replace(str(ROOT), ".")
    if part.result and part.result.exists() and part.result.stat().st_size:
        result = read_json(part.result)
        outcome["result"] = groups(result) if "benchmarks" in result else result
    return outcome


if __name__ == "__main__":
    raise SystemExit(main())
