"""Times the `auto` loader and the official kind of loader in alternating rounds, so that both meet the same noise.

    python -m bench.loading JPEGS

Both deliver two augmented, normalised 224 px views of each image on the device. Ours keeps the novel half decoded, as
it does in training.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bench.baselines.pillow_views import PillowViews
from bench.timed.feeds import CONFIG, imagenet_feed
from bench.timed.measure import DEVICE, as_in_training
from bench.timed.steps import ROWS
from comex_fast.data.batching.colour import Colour
from comex_fast.data.finding.index import index_folder
from comex_fast.encoders.ops import EncoderOps
from comex_fast.io.files import write_json
from comex_fast.io.tables import markdown_table
from comex_fast.machine.runtime import Runtime, hardware_name, wait_for

_ROUNDS = 5


def baseline_views(jpegs: Path, index_dir: Path, batches: int) -> Iterable[list[Tensor]]:
    views = PillowViews(index_folder(jpegs, index_dir).paths, CONFIG)
    return views.batches((np.arange(batches * ROWS) % len(views)).reshape(batches, ROWS).tolist(), DEVICE)


def colour_stage(runtime: Runtime) -> Callable[[list[Tensor]], Tensor]:
    """In training this is part of the compiled step. It is timed here, as the baseline's workers do that work."""
    stage = Colour(CONFIG.augmentation, CONFIG.preprocessing)
    stage.op = EncoderOps.on(runtime.backend).colour_views
    compiled = torch.compile(stage, fullgraph=True, dynamic=False)
    return lambda batch: compiled(batch[1].flatten(0, 1), batch[2].flatten(0, 1))


@cache
def _ours(jpegs: Path, index_dir: Path) -> Callable[[int], Iterable[Tensor]]:
    runtime = as_in_training(CONFIG.execution)
    load, colour = imagenet_feed(jpegs, index_dir, runtime), colour_stage(runtime)
    return lambda batches: map(colour, load(batches))


def images_per_second(is_ours: bool, jpegs: Path, index_dir: Path, batches: int) -> float:
    """From an empty pipeline to the last batch, so nothing is loaded ahead of a round or left over from one."""
    as_in_training(CONFIG.execution)  # Both get the same allocator.
    stream = _ours(jpegs, index_dir)(batches) if is_ours else baseline_views(jpegs, index_dir, batches)
    began = time.perf_counter()
    for _ in stream:
        pass
    wait_for(DEVICE)
    return batches * ROWS / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.loading", description=__doc__)
    parser.add_argument("jpegs", type=Path, help="a folder of full-size photos")
    parser.add_argument("--out", type=Path, help="also write the rounds to this JSON file")
    arguments = parser.parse_args()
    if not arguments.jpegs.is_dir():
        parser.error(f"{arguments.jpegs} is not a folder")
    # Each of the baseline's workers loads whole batches, so they get equal numbers.
    batches, spawn, rounds = 4 * torch.get_num_threads(), multiprocessing.get_context("spawn"), []
    # Each side has a process, because the baseline's workers fork and ours has threads.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as theirs,
        ProcessPoolExecutor(1, spawn) as ours,
    ):
        options = arguments.jpegs, Path(folder)
        ours.submit(images_per_second, True, *options, 2).result()  # It compiles.
        theirs.submit(images_per_second, False, *options, 1).result()
        for _ in range(_ROUNDS):
            baseline = theirs.submit(images_per_second, False, *options, batches).result()
            auto = ours.submit(images_per_second, True, *options, batches).result()
            rounds.append({"baseline": baseline, "auto": auto, "ratio": auto / baseline})
    if arguments.out:
        write_json(arguments.out, {"images_per_second": rounds})
    rows = [
        [str(number), f"{each['baseline']:,.0f}", f"{each['auto']:,.0f}", f"{each['ratio']:.2f}x"]
        for number, each in enumerate(rounds, 1)
    ]
    print(hardware_name(DEVICE))
    print(markdown_table(["Round", "Baseline (images/s)", "auto (images/s)", "Speed"], rows))


if __name__ == "__main__":
    main()
