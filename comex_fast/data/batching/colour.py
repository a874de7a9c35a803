"""The colour stage: from uint8 crops to the encoder's input, for a whole batch on the device.

The host draws a row of numbers for each view, and `comex_kernels.colour_views` applies them. No shape depends on
those draws.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from comex_fast.settings.groups import Augmentation, Preprocessing
from comex_kernels import Shares, colour_views, pack_colours
from comex_kernels.plain import colour as plain

_BLUR_SIGMAS = (0.1, 2.0)


def draw_colours(rng: np.random.Generator, views: int, pictures: int, recipe: Augmentation) -> np.ndarray:
    """[V, N, numbers] for `Colour`."""
    count = views * pictures

    def chance(probability: float) -> np.ndarray:
        return rng.random(count) < probability

    strengths = np.array(recipe.jitter)
    changes = rng.uniform(-np.minimum(strengths, 1), strengths, (count, 4)) * chance(recipe.jitter_prob)[:, None]
    colours = pack_colours(
        changes,
        turns=rng.random((count, 4)).argsort(1),
        grey=chance(recipe.grey_prob),
        solarise_from=np.where(chance(recipe.solarise_prob), rng.random(count), 2.0),
        equalise=chance(recipe.equalise_prob),
        sigma=np.where(chance(recipe.blur_prob), rng.uniform(*_BLUR_SIGMAS, count), 0.0),
    )
    if recipe.cutout:  # The blank square's centre follows.
        colours = np.concatenate([colours, rng.random((count, 2), np.float32)], 1)
    return colours.reshape(views, pictures, -1)


class Colour(nn.Module):
    """Applies `draw_colours`, leaving out the operations that the recipe never draws."""

    def __init__(self, recipe: Augmentation, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.recipe, self.preprocessing = recipe, preprocessing
        self.op: Callable[..., Tensor] = partial(colour_views, backend="torch")

    def forward(self, crops: Tensor, colours: Tensor) -> Tensor:
        """crops [n, 3, S, S] uint8, colours [n, numbers] -> [n, 3, S, S] in autocast's type, channels last"""
        recipe, device = self.recipe, crops.device
        shares = Shares(
            recipe.jitter_prob, recipe.grey_prob, recipe.solarise_prob, recipe.equalise_prob, recipe.blur_prob
        )
        grain = recipe.noise * torch.randn(crops[:, 0].shape, device=device) if recipe.noise else None
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
        mean, std = self.preprocessing.mean, self.preprocessing.std
        own = colours[:, :-2].contiguous() if recipe.cutout else colours
        images = self.op(crops, own, mean, std, grain, shares=shares, dtype=dtype)
        return _cut_out(images, colours[:, -2:], recipe.cutout) if recipe.cutout else images


def _cut_out(images: Tensor, centres: Tensor, side: float) -> Tensor:
    """Cutout (DeVries and Taylor 2017). The centres [n, 2] and the side are shares of the image's side."""
    pixels = (torch.arange(images.shape[-1], device=images.device) + 0.5) / images.shape[-1]
    rows, columns = ((pixels - centres[:, :, None]).abs() < side / 2).unbind(1)
    return images * ~(rows[:, None, :, None] & columns[:, None, None, :])


def standardise(crops: Tensor, preprocessing: Preprocessing) -> Tensor:
    """uint8 [n, 3, S, S] -> the encoder's input for evaluation, float32 and channels last."""
    return plain.standardise(crops, preprocessing.mean, preprocessing.std)
