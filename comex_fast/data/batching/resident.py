"""Small images: decoded once, held on the device, and cropped there."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from comex_fast.data.batching.crops import Crops, centre_crops
from comex_fast.data.batching.loader import DecodingLoader, Loader
from comex_fast.data.batching.prefetch import prefetched
from comex_fast.data.batching.torch_loader import cut
from comex_fast.io.progress_bars import with_progress
from comex_fast.machine.transfer import upload

_CHUNK = 512


class ResidentLoader(Loader):
    def __init__(self, decoder: DecodingLoader, size: int) -> None:
        """Take every picture's central square from `decoder`, at `size` pixels."""
        self.images = images = decoder.images
        self.device = decoder.device
        self.sizes, self.damaged, self.prefetch = np.full_like(images.sizes, size), decoder.damaged, 0
        self.pixels = central_squares(decoder, size)

    def load(self, rows: np.ndarray, groups: Sequence[Crops]) -> list[Tensor]:
        return warp_each(self.pixels[upload(rows, self.device)], groups)

    def resident(self) -> Tensor:
        return self.pixels


def warp_each(pictures: Tensor, groups: Sequence[Crops]) -> list[Tensor]:
    def views(crops: Crops) -> Tensor:
        if crops.size == pictures.shape[-1] and (crops.boxes == (0, 0, 1, 1)).all() and not crops.angles.any():
            return pictures.contiguous(memory_format=torch.channels_last).expand(len(crops.boxes), -1, -1, -1, -1)
        return warp(pictures, *(upload(part, pictures.device) for part in geometry(crops)))

    return list(map(views, groups))


def geometry(crops: Crops) -> tuple[np.ndarray, np.ndarray]:
    """Where a step right, a step down and each view's centre lie in its picture [3, N, V, 2], and the steps [S]."""
    left, top, right, bottom = np.moveaxis(crops.boxes, -1, 0)
    cos, sin, width, height = np.cos(crops.angles), np.sin(crops.angles), right - left, bottom - top
    affine = [[cos * width, sin * width], [-sin * height, cos * height], [left + right - 1, top + bottom - 1]]
    return np.transpose(affine, (0, 3, 2, 1)), (np.arange(crops.size, dtype=np.float32) * 2 + 1) / crops.size - 1


def warp(pictures: Tensor, affine: Tensor, steps: Tensor) -> Tensor:
    """Bilinear crops of uint8 pictures [N, 3, H, W], which are black outside. All views are one tall image."""
    across, down, centre = affine[:, :, :, None, None]
    grid = (steps[:, None] * across + (steps[:, None, None] * down + centre)).flatten(1, 2)
    views = grid_sample(pictures.float(), grid, padding_mode="border", align_corners=False)
    inside = (grid[..., 0].abs() <= 1) & (grid[..., 1].abs() <= 1)
    views = (views * inside[:, None]).round_().to(torch.uint8)
    return views.unflatten(2, (-1, len(steps))).permute(2, 0, 3, 4, 1).contiguous().movedim(-1, 2)


def central_squares(decoder: DecodingLoader, size: int) -> Tensor:
    """uint8 [n, 3, size, size]. `decoder` takes the pictures that are not tiny, and those that failed to decode."""
    images, device = decoder.images, decoder.device
    if images.pixels is not None and images.pixels.shape[1:3] == (size, size):
        return upload(images.pixels.transpose(0, 3, 1, 2), device)

    on_host, is_left = np.empty((len(images), 3, size, size), np.uint8), np.ones(len(images), bool)
    for row, picture in images.tiny_pictures(decoder.workers):
        if picture.shape[:2] == (size, size):
            square = picture
        else:
            box = centre_crops(images.sizes[[row]], size, 1.0).boxes[0, 0]
            square = cut(picture, box, size, decoder.interpolation)
        on_host[row], is_left[row] = square.transpose(2, 0, 1), False
    squares = torch.from_numpy(on_host).to(device)

    def decode(rows: np.ndarray) -> list[Tensor]:
        return decoder.load(rows, [centre_crops(images.sizes[rows], size, 1.0)])

    left = np.flatnonzero(is_left)
    chunks = [left[start : start + _CHUNK] for start in range(0, len(left), _CHUNK)]
    loaded = prefetched(decode, chunks, decoder.prefetch, device)
    for rows, (views,) in zip(with_progress(chunks, "decoding", unit="batch"), loaded, strict=True):
        squares.index_copy_(0, upload(rows, device), views[0])
    return squares
