"""Two augmented, normalised 224 px views of real JPEGs, half of them novel, against the official kind of loader.

Ours keep the novel half decoded, as they do in training.
"""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torchvision import transforms

from bench.measure import DEVICE, measure
from comex_fast import preset
from comex_fast.data.colour import Colour
from comex_fast.data.images import Images
from comex_fast.data.index import index_folder
from comex_fast.data.sampling import Sampler
from comex_fast.data.task import Task
from comex_fast.jobs.prepare import prepare
from comex_fast.method.encoders import smallnet
from comex_fast.training.feeds import ImageFeed
from comex_fast.training.loaders import build_loader
from comex_fast.training.runtime import resolve
from comex_fast.training.world import World

CONFIG = preset("imagenet-a")
ROWS, BATCHES = 256, 4
GROUP = f"loading {ROWS * BATCHES:,} images in two views"


@pytest.fixture(scope="module")
def originals(request: pytest.FixtureRequest) -> Path:
    return Path(request.config.getoption("--jpegs") or pytest.skip("give --jpegs DIR to time the loaders"))


class PillowViews(torch.utils.data.Dataset):
    def __init__(self, paths: list[str]) -> None:
        recipe, self.paths = CONFIG.augmentation, paths
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224, (recipe.min_area, 1.0)),
                transforms.RandomHorizontalFlip(),
                transforms.RandomApply([transforms.ColorJitter(*recipe.jitter)], recipe.jitter_prob),
                transforms.RandomGrayscale(recipe.grey_prob),
                transforms.RandomApply([self.blur], recipe.blur_prob),
                transforms.ToTensor(),
                transforms.Normalize(CONFIG.preprocessing.mean, CONFIG.preprocessing.std),
            ]
        )

    @staticmethod
    def blur(picture: Image.Image) -> Image.Image:
        return picture.filter(ImageFilter.GaussianBlur(float(torch.empty(()).uniform_(0.1, 2))))

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> list[Tensor]:
        with Image.open(self.paths[index % len(self.paths)]) as file:
            picture = file.convert("RGB")
        return [self.transform(picture), self.transform(picture)]


def measure_stream(benchmark: Any, case: str, batches: Iterator[object], ahead: int) -> None:
    """The warm-up uses up whatever was loaded `ahead` while the first call compiled."""

    def call() -> None:
        for _ in itertools.islice(batches, BATCHES):
            pass

    measure(benchmark, GROUP, case, call, warm_up=-(-ahead // BATCHES), memory=False)


@pytest.mark.stock_allocator
def test_baseline(benchmark: Any, originals: Path, tmp_path: Path) -> None:
    workers = torch.get_num_threads()
    views = PillowViews(index_folder(originals, tmp_path).paths)
    loader = torch.utils.data.DataLoader(views, ROWS, num_workers=workers, pin_memory=DEVICE.type == "cuda")
    batches = ([view.to(DEVICE, non_blocking=True) for view in batch] for batch in loader)
    measure_stream(benchmark, "baseline: torchvision and Pillow in worker processes", batches, 2 * workers)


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
    found = index_folder(tmp_path / "copy" if prepared else originals, tmp_path)
    copies = 2 * -(-ROWS // len(found))
    images = Images.join([found] * copies)
    base, novel = np.split(np.arange(len(images)), 2)
    sampler = Sampler.for_discovery(Task(images, base, np.zeros_like(base), novel, [], []), CONFIG.schedule, 1)

    runtime = resolve(replace(CONFIG.execution, loader=loader))  # type: ignore[arg-type]
    source = build_loader(images, CONFIG.preprocessing, CONFIG.execution, runtime)
    feed = ImageFeed(source, smallnet(CONFIG.preprocessing), CONFIG.augmentation, runtime, World())
    source.keep(novel)
    # In training this stage is part of the compiled step. It is timed here, as the baseline's workers do that work.
    colour = torch.compile(Colour(CONFIG.augmentation, CONFIG.preprocessing), fullgraph=True, dynamic=False)
    with closing(feed.batches(sampler.draws(0, 10**6), lambda _: 224)) as batches:
        views = (colour(crops.flatten(0, 1), colours.flatten(0, 1)) for _, crops, colours in batches)
        name = case if coloured else f"{case}, without the colour stage"
        measure_stream(benchmark, name, views if coloured else batches, CONFIG.execution.prefetch + 1)
