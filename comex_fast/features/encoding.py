"""The one way from pictures to features outside a training step."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from comex_fast.config import Augmentation
from comex_fast.data.batching.colour import Colour, draw_colours, standardise
from comex_fast.data.batching.crops import Crops, evaluation_crops, random_crops
from comex_fast.data.batching.loader import Loader, upload
from comex_fast.data.batching.prefetch import prefetched
from comex_fast.encoders.encoder import Encoder
from comex_fast.machine.process import Machine, return_freed_memory
from comex_fast.progress_bars import with_progress

PLAIN = 0
"""The view that evaluation and prediction take. Those from 1 on are augmented."""
BATCH = 64
_RETURN_MEMORY_EVERY = 16


def encode(
    encoder: Encoder,
    loader: Loader,
    rows: np.ndarray,
    machine: Machine,
    views: Sequence[int] = (PLAIN,),
    recipe: Augmentation = Augmentation(),
    *,
    summarise: bool = False,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Each batch of `rows`, with its float32 features [n, views, D] on the CPU. A picture is decoded once for all.

    With `summarise`, the features are the encoder's `summary`.
    """
    runtime, preprocessing = machine.runtime, encoder.preprocessing
    colour, augmented = Colour(recipe, preprocessing), [view for view in views if view != PLAIN]

    def load(batch: np.ndarray) -> list[Tensor]:
        """Each view's crops, and then each augmented view's colours."""
        draws = {view: _draw(loader, batch, view, preprocessing.image_size, recipe) for view in augmented}
        plain = evaluation_crops(loader.sizes[batch], preprocessing)
        crops = loader.load(batch, [plain if view == PLAIN else draws[view][0] for view in views])
        return [*crops, *(upload(colours, runtime.device) for _, colours in draws.values())]

    @torch.no_grad()
    def features_of(loaded: list[Tensor]) -> Tensor:
        colours, features = dict(zip(augmented, loaded[len(views) :], strict=True)), []
        with runtime.autocast():
            for view, (crops,) in zip(views, loaded, strict=False):
                images = standardise(crops, preprocessing) if view == PLAIN else colour(crops, colours[view])
                features.append(encoder.summary(images) if summarise else encoder(images).float())
        return torch.stack(features, 1).cpu()

    encoder.eval()
    batches = [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    loading = prefetched(load, batches, loader.prefetch, runtime.device)
    is_quiet = len(batches) == 1 or not machine.world.is_first
    shown = with_progress(loading, "features", len(batches), unit="batch", disable=is_quiet)
    for number, (loaded, batch) in enumerate(zip(shown, batches, strict=True), 1):
        yield batch, features_of(loaded)
        if number % _RETURN_MEMORY_EVERY == 0 and runtime.device.type == "cpu":
            return_freed_memory()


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
