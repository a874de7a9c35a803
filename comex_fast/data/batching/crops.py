"""Where each view is cut from its picture. Drawn on the host, so every loader cuts the same crops."""

from typing import NamedTuple

import numpy as np

from comex_fast.settings.groups import Augmentation, Preprocessing

_ATTEMPTS = 10
_ASPECT = 4 / 3


class Crops(NamedTuple):
    """V square views of N pictures."""

    size: int
    boxes: np.ndarray
    """[V, N, 4]: left, top, right, bottom as shares of the picture, on whole pixels. Left > right mirrors."""
    angles: np.ndarray
    """[V, N] in radians. Only resident images rotate, and only their boxes may leave the picture."""

    def take(self, pictures: slice | np.ndarray) -> "Crops":
        return Crops(self.size, self.boxes[:, pictures], self.angles[:, pictures])


def pixel_boxes(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Boxes [..., 4] in whole pixels of pictures with these `sizes` [..., 2].

    Each keeps at least one pixel, because a damaged file's stand-in is smaller than its picture.
    """
    corners = (boxes.reshape(*boxes.shape[:-1], 2, 2) * sizes[..., None, :]).round().astype(np.int64)
    start = np.minimum(corners.min(-2), sizes - 1)
    whole = np.concatenate([start, np.maximum(corners.max(-2), start + 1)], -1)
    return np.where(boxes[..., :1] > boxes[..., 2:3], whole[..., [2, 1, 0, 3]], whole)


def centre_crops(sizes: np.ndarray, size: int, share: float) -> Crops:
    """One view of pictures with these `sizes` [N, 2]: the central square over `share` of the shorter side."""
    side = np.maximum(1, (share * sizes.min(1, keepdims=True)).round())
    start = (sizes - side) // 2
    boxes = np.concatenate([start / sizes, (start + side) / sizes], -1)[None].astype(np.float32)
    return Crops(size, boxes, np.zeros(boxes.shape[:2], np.float32))


def evaluation_crops(sizes: np.ndarray, preprocessing: Preprocessing) -> Crops:
    return centre_crops(sizes, preprocessing.image_size, preprocessing.centre_crop)


def random_crops(
    rng: np.random.Generator, sizes: np.ndarray, views: int, size: int, recipe: Augmentation, area: tuple[float, float]
) -> Crops:
    shape = views, len(sizes)
    corners = _resized_crops(rng, sizes, views, area)
    if recipe.pad_prob:
        shifts = np.tile(rng.integers(-recipe.pad, recipe.pad + 1, (*shape, 2)), 2)
        padded = np.concatenate([np.zeros_like(sizes), sizes], -1) + shifts
        corners = np.where(rng.random((*shape, 1)) < recipe.pad_prob, padded, corners)
    boxes = (corners / np.tile(sizes, 2)).astype(np.float32)
    boxes = np.where(rng.random((*shape, 1)) < recipe.flip_prob, boxes[..., [2, 1, 0, 3]], boxes)
    return Crops(size, boxes, np.radians(rng.uniform(-recipe.rotate, recipe.rotate, shape)).astype(np.float32))


def _resized_crops(rng: np.random.Generator, sizes: np.ndarray, views: int, area: tuple[float, float]) -> np.ndarray:
    """[V, N, 4] in whole pixels, distributed as torchvision's RandomResizedCrop."""
    shape = views, len(sizes), _ATTEMPTS
    pixels = rng.uniform(*area, shape) * sizes.prod(1)[:, None]
    aspect = _ASPECT ** rng.uniform(-1, 1, shape)
    widths, heights = np.sqrt(pixels * aspect).round(), np.sqrt(pixels / aspect).round()
    fits = (widths >= 1) & (widths <= sizes[:, :1]) & (heights >= 1) & (heights <= sizes[:, 1:])
    first = *np.indices(shape[:2], sparse=True), fits.argmax(-1)
    first_fit = np.stack([widths[first], heights[first]], -1)

    # Where no attempt fits, take the largest central crop of an allowed aspect.
    found = fits[first][..., None]
    extent = np.where(found, first_fit, np.minimum(sizes, (sizes[:, ::-1] * _ASPECT).round()))
    room = sizes - extent
    start = np.where(found, np.floor(rng.random(room.shape) * (room + 1)), room // 2)
    return np.concatenate([start, start + extent], -1)
