"""How start-up grows with the number of files, and whether memory stays level over epochs. Linux only.

    python -m bench.scaling JPEGS

Its trees are hard links to a few photos, in a temporary folder, so the page cache is warm.
"""

import argparse
import itertools
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from comex_fast import preset
from comex_fast.data.index import walk
from comex_fast.data.sampling import Sampler
from comex_fast.data.sources import imagenet_classes, load_benchmark
from comex_fast.markdown import markdown_table
from comex_fast.runs.manifest import Manifest

CONFIG = preset("imagenet-a")


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def write_tree(root: Path, photos: list[Path], per_class: int) -> None:
    sources = itertools.cycle(photos)
    for name in imagenet_classes(CONFIG.data):
        for part, count in ("train", per_class), ("val", 1):
            (root / part / name).mkdir(parents=True)
            for number in range(count):
                (root / part / name / f"{name}_{number}.JPEG").hardlink_to(next(sources))


def start_up(root: Path) -> list[str]:
    """From a folder to the first batch's rows."""
    before, began = megabytes("VmRSS"), time.perf_counter()
    task, _ = load_benchmark(CONFIG.with_settings(data_dir=root).data, root / ".cache")
    Manifest.of(task)
    next(Sampler.for_discovery(task, CONFIG.schedule, 1).draws(0, 1))
    return [f"{len(task.images):,}", f"{time.perf_counter() - began:.1f}", f"{megabytes('VmHWM') - before:.0f}"]


def epochs(root: Path, loader: str) -> list[str]:
    """Resident memory after each of ten epochs of discovery with a small model, on streamed files."""
    from comex_fast.jobs.parts import new_model, open_feed, read_task
    from comex_fast.machine.process import keep_freed_memory, started
    from comex_fast.training.phases import plan_discovery
    from comex_fast.training.trainer import Trainer

    small = {"encoder": "smallnet", "image_size": 96, "hidden_dim": 64, "batch_size": 32, "compile": False}
    files = {"data_dir": root, "cache_dir": root / ".cache", "train_per_class": 8, "num_base_classes": 16}
    config, sizes = preset("imagenet-a", loader=loader, **small, **files), []  # type: ignore[arg-type]
    keep_freed_memory()
    with started(config.execution) as machine:
        (task, _), model = read_task(config, machine), new_model(config, machine)
        feed, phase = open_feed(task, model, config, machine), plan_discovery(task, config, 1)
        step, length = Trainer(config, machine, model, feed).build_step(phase), phase.sampler.steps_per_epoch
        feed.keep(task.novel)
        for done, batch in enumerate(feed.batches(phase.sampler.draws(0, 10 * length), phase.image_size), 1):
            step(batch)
            sizes += [f"{megabytes('VmRSS'):.0f}"] * (done % length == 0)
    return [loader, *sizes]


def in_new_process(function: Any, *args: Any) -> list[str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.scaling", description=__doc__)
    parser.add_argument("jpegs", type=Path)
    parser.add_argument(
        "--per-class", type=int, nargs="+", default=(143, 1430), help="the files in each tree's classes"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        photos = [Path(shutil.copy(path, scratch)) for _, paths in walk(arguments.jpegs) for path in paths]
        roots, rows = [Path(scratch, name) for name in map(str, arguments.per_class)], []
        for root, per_class in zip(roots, arguments.per_class, strict=True):
            write_tree(root, photos, per_class)
            rows += [[index, *in_new_process(start_up, root)] for index in ("first run", "cached")]
        print(markdown_table(["Index", "Files", "Start-up (s)", "Peak memory added (MB)"], rows), flush=True)
        rows = [in_new_process(epochs, roots[0], loader) for loader in ("dali", "torch")]
        print(markdown_table(["MB after epoch", *map(str, range(1, 11))], rows))


if __name__ == "__main__":
    main()
