"""imagenet-a's batches from a few real JPEGs, repeated. Half of the rows are novel and kept decoded, as in training."""

from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from bench.null_gpu import has_no_values
from bench.steps import ROWS
from comex_fast import InputError, preset
from comex_fast.data.batch_loader import BatchLoader
from comex_fast.data.images import Images
from comex_fast.data.index import index_folder
from comex_fast.data.sampling import Sampler
from comex_fast.data.task import Task
from comex_fast.encoders.from_scratch import smallnet
from comex_fast.machine.process import Machine
from comex_fast.machine.runtime import Runtime
from comex_fast.machine.world import World
from comex_fast.training.feeds import ImageFeed
from comex_fast.training.loader_choice import build_loader

CONFIG = preset("imagenet-a")


def imagenet_feed(jpegs: Path, cache: Path, runtime: Runtime) -> Callable[[int], Generator[list[Tensor], None, None]]:
    """A function that loads so many batches of labels, crops and colours."""
    found = index_folder(jpegs, cache)
    if not len(found):
        raise InputError(f"{jpegs} holds no images")
    images = Images.join([found] * (2 * -(-ROWS // len(found))))
    base, novel = np.split(np.arange(len(images)), 2)
    sampler = Sampler.for_discovery(Task(images, base, np.zeros_like(base), novel, [], []), CONFIG.schedule, 1)

    # A kernel that computes nothing would fail the loader's check, so there it is put in afterwards.
    checked = replace(runtime, backend="torch") if has_no_values() else runtime
    loader = build_loader(images, CONFIG.preprocessing, CONFIG.execution, checked)
    if has_no_values() and isinstance(loader, BatchLoader):
        loader.backend = runtime.backend
    loader.keep(novel)
    feed = ImageFeed(loader, smallnet(CONFIG.preprocessing), CONFIG.augmentation, Machine(runtime, World()))
    return lambda count: feed.batches(sampler.draws(0, count), lambda _: CONFIG.preprocessing.image_size)
