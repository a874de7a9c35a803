"""The main job's step: imagenet-a's discovery at batch 256, beside the official-style step in fp16."""

from contextlib import closing
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import pytest

from bench.timed.feeds import CONFIG, imagenet_feed, packed
from bench.timed.measure import ON_GPU, as_in_training, measure
from bench.timed.steps import FAST, auto_step, baseline_step, fast_step, our_step
from comex_fast.training.cuda_graph import WARM_UP_CALLS

pytestmark = pytest.mark.skipif(not ON_GPU, reason="a step takes a CPU most of a minute")
GROUP = "ImageNet step"
WARM_UP = WARM_UP_CALLS + 5


def test_baseline(benchmark: Any) -> None:
    measure(benchmark, GROUP, "baseline, autocast", baseline_step(CONFIG, as_in_training(CONFIG.execution)), WARM_UP)


def test_compiled_torch(benchmark: Any) -> None:
    """Our step with none of our kernels, compiled and replayed from a graph."""
    step, batch = our_step(CONFIG, replace(as_in_training(CONFIG.execution), backend="torch"))
    measure(benchmark, GROUP, "compiled torch", lambda: step(batch), WARM_UP, memory=False)


def test_ours(benchmark: Any) -> None:
    step, batch, choices = auto_step(CONFIG, as_in_training(CONFIG.execution))
    benchmark.extra_info.update(choices)
    measure(benchmark, GROUP, "ours, as `auto` runs it", lambda: step(batch), WARM_UP, memory=False)


def test_ours_from_jpegs(benchmark: Any, originals: Path, tmp_path: Path) -> None:
    runtime = as_in_training(CONFIG.execution)
    step, _, _ = auto_step(CONFIG, runtime)
    with closing(imagenet_feed(originals, tmp_path, runtime)(10**6)) as batches:
        case = f"ours, fed from JPEGs by the {runtime.loader} loader"
        measure(benchmark, GROUP, case, lambda: step(next(batches)), WARM_UP, memory=False, calls=20)


@pytest.mark.parametrize("source", ["one batch", "raw pixels", "packed JPEGs"])
def test_fast_recipe(benchmark: Any, source: str, originals: Path, tmp_path: Path) -> None:
    """Pretraining at 128 px. What the fed cases take beyond the first is their wait for data."""
    runtime = as_in_training(FAST.execution)
    step, batch = fast_step(runtime, is_discovery=False)
    file = packed(originals, tmp_path, as_pixels=source == "raw pixels")
    with closing(imagenet_feed(file, tmp_path, runtime, FAST, is_cached=False)(10**6)) as batches:
        stream = repeat(batch) if source == "one batch" else batches
        measure(benchmark, "fast recipe's step", source, lambda: step(next(stream)), WARM_UP, memory=False, calls=20)
