"""The one way from pictures to features outside a training step."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from comex_fast.data.batching.colour import Colour, draw_colours, standardise
from comex_fast.data.batching.crops import Crops, evaluation_crops, random_crops
from comex_fast.data.batching.loader import Loader
from comex_fast.data.batching.prefetch import prefetched
from comex_fast.encoders.encoder import Encoder
from comex_fast.io.progress_bars import with_progress
from comex_fast.machine.memory import total_memory
from comex_fast.machine.process import Machine, return_freed_memory
from comex_fast.machine.transfer import upload
from comex_fast.settings.groups import Augmentation

Result = TypeVar("Result")
PLAIN = 0
"""The view that evaluation and prediction take. Those from 1 on are augmented."""
BATCH = 64
_LARGEST_BATCH = 16_384
# A card has room for a batch's activations if it has this many bytes for each of its pixels.
_BYTES_PER_PIXEL = 8000
_RETURN_MEMORY_EVERY = 16


def encode(
    encoder: Encoder,
    loader: Loader,
    rows: np.ndarray,
    machine: Machine,
    views: Sequence[int] = (PLAIN,),
    recipe: Augmentation = Augmentation(),
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Each batch of `rows`, with its float32 features [n, views, D] on the CPU. A picture is decoded once for all."""
    for batch, features in each_batch(encoder, encoder, loader, rows, machine, views, recipe):
        yield batch, torch.stack(features, 1).cpu().float()


def each_batch(
    work: Callable[[Tensor], Result],
    encoder: Encoder,
    loader: Loader,
    rows: np.ndarray,
    machine: Machine,
    views: Sequence[int] = (PLAIN,),
    recipe: Augmentation = Augmentation(),
) -> Iterator[tuple[np.ndarray, list[Result]]]:
    """Each batch of `rows`, with the encoder's `work` on each view of it. That stays on the device."""
    runtime, preprocessing = machine.runtime, encoder.preprocessing
    colour, augmented = Colour(recipe, preprocessing), [view for view in views if view != PLAIN]

    def load(batch: np.ndarray) -> list[Tensor]:
        """Each view's crops, and then each augmented view's colours."""
        draws = {view: _draw(loader, batch, view, preprocessing.image_size, recipe) for view in augmented}
        plain = evaluation_crops(loader.sizes[batch], preprocessing)
        crops = loader.load(batch, [plain if view == PLAIN else draws[view][0] for view in views])
        return [*crops, *(upload(colours, runtime.device) for _, colours in draws.values())]

    @torch.no_grad()
    def results_of(loaded: list[Tensor]) -> list[Result]:
        colours = dict(zip(augmented, loaded[len(views) :], strict=True))
        with runtime.autocast():
            return [
                work(standardise(crops, preprocessing) if view == PLAIN else colour(crops, colours[view]))
                for view, (crops,) in zip(views, loaded, strict=False)
            ]

    encoder.eval()
    size = _batch_size(runtime.device, preprocessing.image_size)
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    loading = prefetched(load, batches, loader.prefetch, runtime.device)
    is_quiet = len(batches) == 1 or not machine.world.is_first
    shown = with_progress(loading, "features", len(batches), unit="batch", disable=is_quiet)
    for number, (loaded, batch) in enumerate(zip(shown, batches, strict=True), 1):
        yield batch, results_of(loaded)
        if number % _RETURN_MEMORY_EVERY == 0 and runtime.device.type == "cpu":
            return_freed_memory()


def _batch_size(device: torch.device, image_size: int) -> int:
    if device.type != "cuda":
        return BATCH
    fitting = int(total_memory(device) / _BYTES_PER_PIXEL / image_size**2)
    return min(_LARGEST_BATCH, max(BATCH, fitting // BATCH * BATCH))


def _draw(loader: Loader, rows: np.ndarray, view: int, size: int, recipe: Augmentation) -> tuple[Crops, np.ndarray]:
    """One augmented view of each row. It follows from the picture's content and the view's number alone."""
    crops, colours = [], []
    for row in rows.tolist():
        rng = np.random.default_rng([view, int(loader.images.digests[row]) % 2**64])
        crops.append(random_crops(rng, loader.sizes[[row]], 1, size, recipe, (recipe.min_area, 1.0)))
        colours.append(draw_colours(rng, 1, 1, recipe)[0, 0])
    boxes = np.concatenate([crop.boxes for crop in crops], 1)
    angles = np.concatenate([crop.angles for crop in crops], 1)
    return Crops(size, boxes, angles), np.stack(colours)
