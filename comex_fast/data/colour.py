"""The colour stage: from uint8 crops to the encoder's input, for a whole batch on the device.

It follows torchvision's transforms, in the order jitter, grey, solarise, equalise, blur. The host draws a row of
numbers for each view, and the device applies every operation to every view, so no shape depends on chance.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from comex_fast.config import Augmentation, Preprocessing

Planes = tuple[Tensor, Tensor, Tensor]

# Brightness, contrast and saturation are each a blend, `own * pixel + grey * its grey + mean * the mean grey`.
# Jitter takes them and the hue in a random order: up to three blends, the hue, and up to three more.
_CHAIN = 6 * 3 + 1
_JITTER, _BEFORE_CONTRAST = slice(0, _CHAIN), slice(_CHAIN, 2 * _CHAIN)
_GREY, _SOLARISE, _EQUALISE, _SIGMA = range(2 * _CHAIN, 2 * _CHAIN + 4)
_BLUR_SIGMAS = (0.1, 2.0)
_BLUR_RADIUS = 6


def draw_colours(rng: np.random.Generator, views: int, pictures: int, recipe: Augmentation) -> np.ndarray:
    """[V, N, numbers] for `Colour`."""
    count = views * pictures

    def chance(probability: float) -> np.ndarray:
        return rng.random(count) < probability

    strengths = np.array(recipe.jitter)
    changes = rng.uniform(-np.minimum(strengths, 1), strengths, (count, 4)) * chance(recipe.jitter_prob)[:, None]
    return pack_colours(
        changes,
        turns=rng.random((count, 4)).argsort(1),
        grey=chance(recipe.grey_prob),
        solarise_from=np.where(chance(recipe.solarise_prob), rng.random(count), 2.0),
        equalise=chance(recipe.equalise_prob),
        sigma=np.where(chance(recipe.blur_prob), rng.uniform(*_BLUR_SIGMAS, count), 0.0),
    ).reshape(views, pictures, -1)


def pack_colours(
    changes: np.ndarray,
    turns: np.ndarray,
    grey: np.ndarray,
    solarise_from: np.ndarray,
    equalise: np.ndarray,
    sigma: np.ndarray,
) -> np.ndarray:
    """`changes` and `turns` are [n, 4], for brightness, contrast, saturation and hue; the others are [n]."""
    before_contrast = np.where(turns < turns[:, 1:2], changes, 0.0)
    columns = _chain(changes, turns), _chain(before_contrast, turns), grey, solarise_from, equalise, sigma
    return np.column_stack(columns).astype(np.float32)


def _chain(changes: np.ndarray, turns: np.ndarray) -> np.ndarray:
    rows = np.arange(len(changes))
    slots = turns[:, :3] + 2 * (turns[:, :3] > turns[:, 3:])
    blends = np.tile([1.0, 0.0, 0.0], (len(changes), 6, 1))
    blends[rows[:, None], slots, 0] += changes[:, :3]
    blends[rows, slots[:, 1], 2] = -changes[:, 1]
    blends[rows, slots[:, 2], 1] = -changes[:, 2]
    return np.column_stack([blends.reshape(len(changes), -1), changes[:, 3]])


class Colour(nn.Module):
    """Applies `draw_colours`, leaving out the operations that the recipe never draws."""

    def __init__(self, recipe: Augmentation, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.recipe, self.preprocessing = recipe, preprocessing

    def forward(self, crops: Tensor, colours: Tensor) -> Tensor:
        """crops [n, 3, S, S] uint8, colours [n, numbers] -> float32 [n, 3, S, S], channels last"""
        recipe, numbers = self.recipe, colours.T[:, :, None, None]
        planes = _planes(crops / 255)
        if recipe.jitter_prob:
            mean = _grey(_jitter(planes, numbers[_BEFORE_CONTRAST], 0.0)).mean((1, 2), keepdim=True)
            planes = _jitter(planes, numbers[_JITTER], mean)
        if recipe.grey_prob:
            grey = _grey(planes)
            red, green, blue = (torch.where(numbers[_GREY] > 0, grey, plane) for plane in planes)
            planes = red, green, blue

        images, numbers = torch.stack(planes, 1), numbers[:, :, None]
        if recipe.solarise_prob:
            images = torch.where(images >= numbers[_SOLARISE], 1 - images, images)
        if recipe.equalise_prob:
            images = torch.where(numbers[_EQUALISE] > 0, _equalise(images), images)
        if recipe.blur_prob:
            images = _blur(images, numbers[_SIGMA])
        if recipe.noise:
            images = images + recipe.noise * torch.randn_like(images[:, :1])
        return standardise(images, self.preprocessing)


def standardise(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """[n, 3, S, S] from 0 to 1 -> the encoder's input, channels last."""
    channels = zip(images.unbind(1), preprocessing.mean, preprocessing.std, strict=True)
    return torch.stack([(plane - mean) / std for plane, mean, std in channels], -1).permute(0, 3, 1, 2)


def _planes(images: Tensor) -> Planes:
    return images[:, 0], images[:, 1], images[:, 2]


def _grey(planes: Planes) -> Tensor:
    return 0.299 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2]


def _jitter(planes: Planes, chain: Tensor, mean: Tensor | float) -> Planes:
    for slot in range(6):
        if slot == 3:
            planes = _shift_hue(planes, chain[-1])
        offset = chain[3 * slot + 1] * _grey(planes) + chain[3 * slot + 2] * mean
        red, green, blue = ((chain[3 * slot] * plane + offset).clamp(0, 1) for plane in planes)
        planes = red, green, blue
    return planes


def _shift_hue(planes: Planes, turn: Tensor) -> Planes:
    """Turn the HSV hue, which keeps each pixel's largest and smallest channel values."""
    red, green, blue = planes
    top = torch.maximum(torch.maximum(red, green), blue)
    chroma = top - torch.minimum(torch.minimum(red, green), blue)
    rise = torch.where(
        top == red, green - blue, torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = rise / chroma.clamp_min(1e-12) + 6 * turn  # In sixths of the circle.

    def channel(primary: int) -> Tensor:
        away = hue - primary
        distance = (away - 6 * (away * (1 / 6)).round()).abs()
        return top - chroma * (distance - 1).clamp(0, 1)

    return channel(0), channel(2), channel(4)


def _equalise(images: Tensor) -> Tensor:
    """Flatten each channel's histogram by Pillow's rule."""
    levels = (images * 255).round().long().flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp_min(1)).clamp_max(255)
    return torch.where(step > 0, table.gather(2, levels), levels).view(images.shape) / 255


def _blur(images: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian along each axis in turn. Sums of shifted slices fuse under compilation; a convolution would not."""
    size = images.shape[-1]
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=images.device).view(-1, 1, 1, 1, 1)
    weights = (-0.5 * (offsets / sigma.clamp_min(1e-3)) ** 2).softmax(0)
    images = pad(images, [_BLUR_RADIUS] * 4, mode="replicate")
    for axis in (-2, -1):
        blurred = weights[0] * images.narrow(axis, 0, size)
        for shift in range(1, len(weights)):
            blurred = blurred + weights[shift] * images.narrow(axis, shift, size)
        images = blurred
    return images
