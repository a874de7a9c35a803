"""imagenet-a's batches from a few real JPEGs, repeated."""

import shutil
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from bench.null_gpu import has_no_values
from bench.timed.steps import FAST_SIZE, ROWS
from comex_fast import Config, InputError, preset
from comex_fast.data.batching.batch_loader import BatchLoader
from comex_fast.data.batching.pixel_loader import PixelLoader
from comex_fast.data.finding.index import index_folder
from comex_fast.data.images import Images
from comex_fast.data.pack import Pack
from comex_fast.data.task import Task
from comex_fast.encoders.from_scratch import smallnet
from comex_fast.encoders.ops import Backends
from comex_fast.jobs.pack import pack
from comex_fast.machine.process import Machine
from comex_fast.machine.runtime import Runtime
from comex_fast.machine.world import World
from comex_fast.training.feeds import ImageFeed
from comex_fast.training.loader_choice import build_loader
from comex_fast.training.phases import plan_discovery, plan_pretraining

CONFIG = preset("imagenet-a")


Batches = Callable[[int], Generator[list[Tensor], None, None]]


def imagenet_feed(
    source: Path, cache: Path, runtime: Runtime, config: Config = CONFIG, *, is_cached: bool = True
) -> Batches:
    """A function that loads so many batches of labels, crops and colours, from a folder or a pack.

    They are those of discovery, whose novel half is kept decoded, or else those of pretraining, where nothing is.
    """
    pack = Pack(source) if source.is_file() else None
    found = Images.in_pack(pack, 0, len(pack.records)) if pack else index_folder(source, cache)
    if not len(found):
        raise InputError(f"{source} holds no images")
    images = Images.join([found] * (2 * -(-ROWS // len(found))))
    base, novel = np.split(np.arange(len(images)), 2)
    plan = plan_discovery if is_cached else plan_pretraining
    phase = plan(Task(images, base, np.zeros_like(base), novel, [], []).numbered(), config, 1)

    # A kernel that computes nothing would fail the loader's check, so there it is put in afterwards.
    checked = replace(runtime, backend="torch") if has_no_values() else runtime
    loader = build_loader(images, config.preprocessing, config.execution, checked)
    if has_no_values() and isinstance(loader, BatchLoader | PixelLoader):
        loader.backend = runtime.backend
    if is_cached:
        loader.keep(novel)
    feed = ImageFeed(loader, smallnet(config.preprocessing), Machine(runtime, World()))
    feed.prepare(phase, Backends(runtime.backend))
    return lambda count: feed.batches(phase.sampler.draws(0, count), lambda _: phase.image_size(0))


def packed(jpegs: Path, scratch: Path, *, as_pixels: bool) -> Path:
    """These photos as a pack, of their own bytes or of 128 px squares."""
    root, file = scratch / "layout", scratch / f"{'pixels' if as_pixels else 'bytes'}.pack"
    if not root.exists():
        for part in "train", "val":
            shutil.copytree(jpegs, root / part / "class")
    pack(root, file, FAST_SIZE if as_pixels else None, as_pixels, workers=1)
    return file
