"""Two augmented, normalised 224 px views of real JPEGs, half of them novel, against the official kind of loader.

Ours keep the novel half decoded, as they do in training.
"""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch

from bench.feeds import CONFIG, imagenet_feed
from bench.loading import baseline_views, colour_stage
from bench.measure import as_in_training, measure
from bench.steps import ROWS
from comex_fast.jobs.prepare import prepare

BATCHES = 4
GROUP = f"loading {ROWS * BATCHES:,} images in two views"


def measure_stream(benchmark: Any, case: str, batches: Iterator[object], ahead: int) -> None:
    """The warm-up uses up whatever was loaded `ahead` while the first call compiled."""

    def call() -> None:
        for _ in itertools.islice(batches, BATCHES):
            pass

    measure(benchmark, GROUP, case, call, warm_up=-(-ahead // BATCHES), memory=False)


@pytest.mark.stock_allocator
def test_baseline(benchmark: Any, originals: Path, tmp_path: Path) -> None:
    with closing(baseline_views(originals, tmp_path, 10**4)) as batches:
        case = "baseline: torchvision and Pillow in worker processes"
        measure_stream(benchmark, case, batches, 2 * torch.get_num_threads())


@pytest.mark.parametrize("coloured", [True, False], ids=["views", "crops only"])
@pytest.mark.parametrize(
    ("case", "loader", "prepared"),
    [
        ("DALI", "dali", False),
        ("DALI, prepared copy", "dali", True),
        ("torch loader", "torch", False),
        ("torch loader, prepared copy", "torch", True),
    ],
)
def test_loader(
    benchmark: Any, originals: Path, tmp_path: Path, case: str, loader: str, prepared: bool, coloured: bool
) -> None:
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    if prepared:
        prepare(originals, tmp_path / "copy", size=256, quality=90, workers=None)
    runtime = as_in_training(replace(CONFIG.execution, loader=loader))  # type: ignore[arg-type]
    with closing(imagenet_feed(tmp_path / "copy" if prepared else originals, tmp_path, runtime)(10**6)) as batches:
        name = case if coloured else f"{case}, without the colour stage"
        views = map(colour_stage(runtime), batches) if coloured else batches
        measure_stream(benchmark, name, views, CONFIG.execution.prefetch + 1)
