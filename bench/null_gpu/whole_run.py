"""A whole run on the null GPU, from the command to the report: first with empty caches, and then again.

Whatever the host reads from the card is zero, so the run's results mean nothing.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench import null_gpu
from bench.timed.noise_pack import write_pack
from comex_fast.io.files import read_json, write_json

# The classes, the training and test pictures of each, and their side.
_CIFAR100 = 100, (500, 100), 32
_DATA = {
    "cifar10": (10, (5000, 1000), 32),
    "cifar100-20": _CIFAR100,
    "cifar100-50": _CIFAR100,
    "cifar100-70": _CIFAR100,
}
PRESETS = ["digits", *_DATA]


def rehearse(preset: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        scratch, seconds = Path(folder), []
        flags = ["--preset", preset, "--cache-dir", f"{folder}/cache"]
        if preset in _DATA:
            write_pack(scratch / "data.pack", *_DATA[preset])
            flags += ["--recipe", "fast", "--data-dir", f"{folder}/data.pack"]
        caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        environment = null_gpu.environment(values=False) | caches | {"NULL_GPU_READS_ZEROS": "1"}
        for name in "cold", "warm":
            began = time.perf_counter()
            command = [sys.executable, "-m", __name__, f"{folder}/counts.json", *flags, "--out", f"{folder}/{name}"]
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
            seconds.append(round(time.perf_counter() - began, 1))
        return {"host_seconds": seconds[1], "cold_seconds": seconds[0]} | read_json(scratch / "counts.json")


def _train(counts_file: str, *flags: str) -> int:
    from bench.null_gpu.counters import totals
    from comex_fast.cli import main

    _search_for_as_long_as_allowed()
    status, counts = main(["train", *flags]), totals()
    shown = {name: counts[name] for name in ("syncs", "bytes_to_host", "captures", "replays", "violations")}
    write_json(Path(counts_file), {"launches": counts["kernels"] - counts["captured_kernels"]} | shown)
    return status


def _search_for_as_long_as_allowed() -> None:
    """Zeros would end calibration and the k-means baselines at once, and so hide their waits and launches."""
    import torch

    from comex_fast.evaluation import kmeans

    def step(optimiser: Any, objective: Any) -> None:
        for _ in range(optimiser.defaults["max_eval"]):
            objective()

    def have_moved(centres: torch.Tensor, before: torch.Tensor) -> bool:
        look(centres, before)
        return True

    look = kmeans._have_moved
    torch.optim.LBFGS.step = step  # type: ignore[method-assign]
    kmeans._have_moved = have_moved


if __name__ == "__main__":
    sys.exit(_train(*sys.argv[1:]))
