"""Everything to run on a GPU, within eight minutes: tests, doctor, a short training run and the benchmarks.

Each part is a process of its own with a time limit, so each reports whatever happens to the others. The parts
that are not timed run side by side. Parts that need DALI skip themselves where it is missing.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.measure import DEVICE
from bench.report import groups
from comex_fast.files import read_json, write_json
from comex_fast.run_folder import package_versions
from comex_fast.training.runtime import hardware_name

ROOT = Path(__file__).parent.parent
_CHECKS_SHARE = 0.35
_GRACE_SECONDS = 5
_PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]


def run_part(arguments: list[str], deadline: float, result: Path | None = None) -> dict[str, Any]:
    began = time.monotonic()
    if deadline <= began:
        return {"status": "timed out", "seconds": 0}
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=output, stderr=output)
        try:
            status = "passed" if process.wait(deadline - began) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            process.send_signal(signal.SIGINT)  # pytest then reports and saves what has finished.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()
            process.wait()
        output.seek(0)
        part = {"status": status, "seconds": round(time.monotonic() - began, 1), "output": output.read()[-6000:]}
    return part | ({"result": read_json(result)} if result and result.exists() and result.stat().st_size else {})


def checks(scratch: Path) -> dict[str, tuple[list[str], Path | None]]:
    kernel_tests = ["sinkhorn", "queue_aggregate", "cosine_logits", "swapped_cross_entropy", "ops"]
    return {
        **{f"tests: {name}": ([*_PYTEST, "-m", "", f"tests/kernels/test_{name}.py"], None) for name in kernel_tests},
        "tests: parity": ([*_PYTEST, "tests/test_official_parity.py"], None),
        "tests: step and loaders": ([*_PYTEST, "tests/training/test_step.py", "tests/data/test_loaders.py"], None),
        "doctor": (["-m", "comex_fast", "doctor"], None),
        "training": (
            ["-m", "comex_fast", "train", "--compile", "--out", str(scratch / "run")],
            scratch / "run/metrics.json",
        ),
    }


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=7.7, help="the time for all parts together")
    parser.add_argument("--jpegs", type=Path, help="a folder of full-size photos, to time the loaders too")
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    began, seconds = time.monotonic(), 60 * arguments.minutes
    parts: dict[str, Any] = {}

    def record(name: str, part: dict[str, Any]) -> None:
        parts[name] = part
        print(f"{name:<32}{part['status']:<11}{part['seconds']:>6.0f} s", flush=True)
        write_json(arguments.out, {"hardware": hardware_name(DEVICE), "versions": package_versions(), "parts": parts})

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(16) as pool:
        scratch, deadline = Path(folder), began + _CHECKS_SHARE * seconds
        running = {
            name: pool.submit(run_part, command, deadline, result)
            for name, (command, result) in checks(scratch).items()
        }
        for name, future in running.items():
            record(name, future.result())

        suites = {
            "ops": ["-k", "not bench_step and not bench_loading"],
            "heads": ["-k", "test_heads or test_baseline_heads"],
            "step": ["-k", "test_step or test_baseline_step"],
        }
        if arguments.jpegs:
            suites["loading"] = ["-k", "bench_loading", "--jpegs", str(arguments.jpegs.absolute())]
        for index, (name, options) in enumerate(suites.items()):
            deadline = time.monotonic() + (began + seconds - time.monotonic()) / (len(suites) - index)
            path = scratch / f"{name}.json"
            part = run_part([*_PYTEST, "bench", *options, f"--benchmark-json={path}"], deadline, path)
            if "result" in part:
                part["result"] = {
                    group: [{key: value for key, value in case.items() if key != "data"} for case in cases]
                    for group, cases in groups(part["result"]).items()
                }
            record(f"benchmarks: {name}", part)
    print(f"Written to {arguments.out}")
    return int(any(part["status"] != "passed" for part in parts.values()))


if __name__ == "__main__":
    raise SystemExit(main())
