"""The colour stage: from uint8 crops to the encoder's input, for a whole batch on the device.

It follows torchvision's transforms, in the order jitter, grey, solarise, equalise, blur, with 8-bit pixels between
them. The host draws a row of numbers for each view. No shape depends on those draws.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from comex_fast.config import Augmentation, Preprocessing

Planes = tuple[Tensor, Tensor, Tensor]

# Brightness, contrast and saturation are each a blend, `own * pixel + grey * its grey + mean * the mean grey`.
# Jitter takes them and the hue in a random order: up to three blends, the hue, and up to three more.
_JITTER_NUMBERS = 1 + 2 * (6 * 3 + 1)
_JITTER = slice(_JITTER_NUMBERS)
_GREY, _SOLARISE, _EQUALISE, _BLUR = (
    slice(column, column + 1) for column in range(_JITTER_NUMBERS, _JITTER_NUMBERS + 4)
)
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
    jitter = changes.any(1), _chain(changes, turns), _chain(before_contrast, turns)
    columns = *jitter, grey, 1 - solarise_from, equalise, sigma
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
        # One plane for each channel, because a loop over three interleaved channels is too short to vectorise.
        recipe, crops = self.recipe, torch.stack(crops.unbind(1), 1)
        for probability, columns, operation in (
            (recipe.jitter_prob, _JITTER, _jitter),
            (recipe.grey_prob, _GREY, _to_grey),
            (recipe.solarise_prob, _SOLARISE, _solarise),
            (recipe.equalise_prob, _EQUALISE, _equalise),
            (recipe.blur_prob, _BLUR, _blur),
        ):
            if probability:
                crops = _where_drawn(crops, colours[:, columns], probability, operation)
        return standardise(crops, self.preprocessing, recipe.noise)


def standardise(crops: Tensor, preprocessing: Preprocessing, noise: float = 0.0) -> Tensor:
    """uint8 [n, 3, S, S] -> the encoder's input, channels last."""
    planes = _planes(crops * (1 / 255))
    grain = noise * torch.randn_like(planes[0]) if noise else 0.0
    channels = zip(planes, preprocessing.mean, preprocessing.std, strict=True)
    return torch.stack([(plane + grain - mean) * (1 / std) for plane, mean, std in channels], -1).permute(0, 3, 1, 2)


def _where_drawn(
    crops: Tensor, numbers: Tensor, probability: float, operation: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Apply an operation to the views whose first number is positive, and compute it for few others.

    It takes a fixed count of views, five standard deviations above the mean count that draws it. Less than once in
    100,000 batches, that leaves a view out.
    """
    views = len(crops)
    count = min(views, int(views * probability + 5 * (views * probability * (1 - probability)) ** 0.5) + 2)
    drawn, rows = numbers[:, 0].topk(count)
    chosen = crops[rows]
    changed = (operation(chosen * (1 / 255), numbers[rows].T[:, :, None, None]) * 255).round().to(torch.uint8)
    return crops.index_put((rows,), torch.where(drawn[:, None, None, None] > 0, changed, chosen))


def _jitter(images: Tensor, numbers: Tensor) -> Tensor:
    whole, before_contrast = numbers[1:].chunk(2)
    mean = _grey(_run_chain(_planes(images), before_contrast, 0.0)).mean((1, 2), keepdim=True)
    return torch.stack(_run_chain(_planes(images), whole, mean), 1)


def _to_grey(images: Tensor, _: Tensor) -> Tensor:
    return _grey(_planes(images))[:, None]


def _solarise(images: Tensor, numbers: Tensor) -> Tensor:
    return torch.where(images >= 1 - numbers[0, :, None], 1 - images, images)


def _planes(images: Tensor) -> Planes:
    return images[:, 0], images[:, 1], images[:, 2]


def _grey(planes: Planes) -> Tensor:
    return 0.299 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2]


def _run_chain(planes: Planes, chain: Tensor, mean: Tensor | float) -> Planes:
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


def _equalise(images: Tensor, _: Tensor) -> Tensor:
    """Flatten each channel's histogram by Pillow's rule."""
    levels = (images * 255).round().long().flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp_min(1)).clamp_max(255)
    return torch.where(step > 0, table.gather(2, levels), levels).reshape(images.shape) / 255


def _blur(images: Tensor, numbers: Tensor) -> Tensor:
    """A Gaussian along each axis in turn. Sums of shifted slices fuse under compilation; a convolution would not."""
    size = images.shape[-1]
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=images.device).view(-1, 1, 1, 1, 1)
    weights = (-0.5 * (offsets / numbers[0, :, None].clamp_min(1e-3)) ** 2).softmax(0)
    for axis in (2, 3):
        first, last = (images.narrow(axis, edge, 1).repeat_interleave(_BLUR_RADIUS, axis) for edge in (0, size - 1))
        padded = torch.cat([first, images, last], axis)
        images = weights[0] * padded.narrow(axis, 0, size)
        for shift in range(1, len(weights)):
            images = images + weights[shift] * padded.narrow(axis, shift, size)
    return images
