"""Compiles and captures imagenet-a's discovery step on the null GPU, or takes a whole run through it.

It needs no GPU, and none of its figures is a GPU's time. docs/null-gpu.md defines each of them.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from bench import null_gpu
from bench.null_gpu import traffic, whole_run
from bench.null_gpu.counters import counting
from bench.timed.feeds import CONFIG, imagenet_feed, packed
from bench.timed.measure import as_in_training
from bench.timed.steps import fast_step, our_step
from comex_fast.io.files import read_json, write_json
from comex_fast.machine.runtime import Runtime, has_dali
from comex_fast.machine.world import joined
from comex_fast.runs.provenance import package_versions
from comex_fast.training.step import Step

ROOT = Path(__file__).parent.parent
_TIMED_BATCHES = 20
_TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.rehearse", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/rehearsal.json"))
    parser.add_argument("--jpegs", type=Path, help="ImageNet-sized photos; by default, two that scikit-learn ships")
    parser.add_argument("--backend", choices=["triton", "torch"], default="triton")
    parser.add_argument("--run", choices=whole_run.PRESETS, help="a whole run of this preset, in place of the step")
    parser.add_argument("--part-into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part_into:
        rehearse_here(arguments.part_into, arguments.jpegs, arguments.backend)
        return
    if reason := null_gpu.why_unavailable():
        parser.error(f"the null GPU cannot run: {reason}")
    if arguments.jpegs and not arguments.jpegs.is_dir():
        parser.error(f"--jpegs {arguments.jpegs} is not a folder")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)

    if arguments.run:
        write_json(arguments.out, whole_run.rehearse(arguments.run) | {"versions": package_versions()})
        print(arguments.out.read_text())
        return

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        jpegs = arguments.jpegs or _sample_jpegs(scratch / "jpegs")
        part = [
            "-m",
            "bench.rehearse",
            "--part-into",
            folder,
            "--jpegs",
            jpegs.absolute(),
            "--backend",
            arguments.backend,
        ]
        for launcher in ([], _TORCHRUN):
            subprocess.run([sys.executable, *launcher, *part], cwd=ROOT, env=null_gpu.environment(False), check=True)
        alone, *ranks = (read_json(scratch / f"{name}.json") for name in ("0-of-1", "0-of-2", "1-of-2"))
    captured = all(
        (rank["graphs"], rank["syncs"], rank["violations"]) == (1, 0, 0) and rank["collectives"] for rank in ranks
    )
    counts = alone | {"captured_with_two_ranks": captured, "two_ranks": ranks[0], "versions": package_versions()}
    write_json(arguments.out, counts)
    print(arguments.out.read_text())


def rehearse_here(folder: Path, jpegs: Path, backend: Any) -> None:
    """One rank's share, in a process that has the null GPU."""
    runtime = as_in_training(replace(CONFIG.execution, backend=backend))
    # Timing candidates would only waste time here.
    torch._inductor.config.triton.autotune_pointwise = torch._inductor.config.dynamic_scale_rblock = False
    with joined(runtime.device) as world:
        step, batch = our_step(CONFIG, runtime, world)
        with closing(step):
            counts, moved = _count_step(step, batch)
    if world.size == 1:
        batches = imagenet_feed(jpegs, folder, runtime)(1)
        with traffic.of_our_kernels() as cropped:
            list(batches)
        moved += cropped
        feeds = {name: (jpegs, replace(runtime, loader=name)) for name in ["dali"] * has_dali() + ["torch"]}
        feeds["packed_jpeg"] = packed(jpegs, folder, as_pixels=False), runtime
        feeds["packed_pixels"] = packed(jpegs, folder, as_pixels=True), runtime
        counts |= {
            "tflop": round(_flop(runtime) / 1e12, 2),
            "traffic_gb": {part: round(moved[part] / 1e9, 2) for part in ("input", "encoder", "heads")},
            "host_ms": {"dali": None} | {name: _host_ms(source, folder, own) for name, (source, own) in feeds.items()},
            "fast": _count_fast_steps(runtime),
        }
    write_json(folder / f"{world.rank}-of-{world.size}.json", counts)


def _count_step(step: Step, batch: list[Tensor]) -> tuple[dict[str, Any], Counter[str]]:
    with traffic.of_compiled_kernels() as compiled:
        for _ in range(step.start_up_calls - 1):
            step(batch)
    with traffic.of_our_kernels() as ours, counting() as captured:
        step(batch)
    with counting() as steady:
        step(batch)
    counts = {
        "graphs": steady["replays"],
        "syncs": steady["syncs"],
        "launches": captured["kernels"],
        "launches_outside_the_graph": steady["kernels"] + steady["collectives"],
        "collectives": captured["collectives"],
        "violations": captured["violations"] + steady["violations"],
    }
    copied_in = Counter(input=2 * sum(tensor.nbytes for tensor in batch))  # To the graph's own inputs.
    return counts, compiled + ours + copied_in


def _count_fast_steps(runtime: Runtime) -> dict[str, int]:
    """The larger of each count in the two phases."""
    counts = []
    for is_discovery in False, True:
        step, batch = fast_step(runtime, is_discovery=is_discovery)
        with closing(step):
            counts.append(_count_step(step, batch)[0])
    return {name: max(own[name] for own in counts) for name in ("graphs", "syncs", "launches", "violations")}


def _flop(runtime: Runtime) -> int:
    """Of the plain step, whose every product torch's counter can see."""
    step, batch = our_step(CONFIG, replace(runtime, backend="torch", compile=False, cuda_graph=False))
    with FlopCounterMode(display=False) as counter:
        step(batch)
    return counter.get_total_flops()


def _host_ms(source: Path, cache: Path, runtime: Runtime) -> float:
    """Processor time of all threads for one batch with nothing cached: the median of five rounds."""
    rounds, load = [], imagenet_feed(source, cache, runtime, is_cached=False)
    with closing(load(10**6)) as batches:
        for _ in range(1 + 5):
            began = time.process_time()
            for _ in range(_TIMED_BATCHES):
                next(batches)
            rounds.append(1000 * (time.process_time() - began) / _TIMED_BATCHES)
    return round(statistics.median(rounds[1:]), 1)


def _sample_jpegs(folder: Path) -> Path:
    """At ImageNet's usual 500 x 375, and near its mean of 110 kB a file."""
    folder.mkdir()
    for number, pixels in enumerate(load_sample_images().images):
        Image.fromarray(pixels).resize((500, 375)).save(folder / f"{number}.jpg", quality=96, subsampling=0)
    return folder


if __name__ == "__main__":
    main()
