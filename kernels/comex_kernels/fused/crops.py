"""Resized crops of a whole batch of pictures in one launch, read from wherever each picture lies."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from comex_kernels.fused import tiles
from comex_kernels.fused.launch import block, buffer, cdiv, launch

# A row's taps are taken four at a time, with whole numbers as weights. Converting each byte would take a slow unit.
_AT_ONCE = tl.constexpr(4)
_ONE = tl.constexpr(2.0**20)


@triton.jit
def _taps(positions: tl.tensor, length: tl.tensor, SIZE: tl.constexpr, CUBIC: tl.constexpr) -> tl.tuple:
    """Along one axis: each output's centre and first source pixel, the most taps of any, and the filter's steepness."""
    scale = length.to(tl.float32) / SIZE
    stretch = tl.maximum(scale, 1.0)
    support = (2.0 if CUBIC else 1.0) * stretch
    centre = (positions.to(tl.float32) + 0.5) * scale
    first = tl.maximum(tl.floor(centre - support + 0.5), 0.0).to(tl.int32)
    return centre, first, tl.ceil(2 * support).to(tl.int32), 1 / stretch


@triton.jit
def _weight(
    source: tl.tensor, centre: tl.tensor, steepness: tl.tensor, length: tl.tensor, CUBIC: tl.constexpr
) -> tl.tensor:
    """Pillow's triangle, or its cubic with a = -0.5. Pixels beyond the box count for nothing."""
    x = tl.abs(source.to(tl.float32) + 0.5 - centre) * steepness
    if CUBIC:
        near = (1.5 * x - 2.5) * x * x + 1
        far = ((-0.5 * x + 2.5) * x - 4) * x + 2
        weight = tl.where(x < 1, near, tl.where(x < 2, far, 0.0))
    else:
        weight = tl.maximum(1 - x, 0.0)
    return tl.where(source < length, weight, 0.0)


@triton.jit
def _along_row(pixels: tl.tensor, stride: int, weights: tl.tuple, IS_INSIDE: tl.constexpr) -> tl.tensor:
    total = tl.zeros(pixels.shape, tl.int32)
    for tap in tl.static_range(_AT_ONCE):
        own = pixels + tap * stride
        total += weights[tap] * (tl.load(own) if IS_INSIDE else tl.load(own, weights[tap] != 0, 0)).to(tl.int32)
    return total.to(tl.float32)


@triton.jit
def _crop_kernel(
    regions: tl.tensor, crops: tl.tensor,
    SIZE: tl.constexpr, CUBIC: tl.constexpr, IS_USUAL: tl.constexpr, BLOCK_Y: tl.constexpr, BLOCK_X: tl.constexpr,
) -> None:  # fmt: skip
    """In the usual batch every box is interleaved and four pixels wide. A row's twelve loads then share one address."""
    crop, tile = tiles.split(tl.program_id(0), tl.cdiv(SIZE, BLOCK_Y) * tl.cdiv(SIZE, BLOCK_X))
    ys = tile.to(tl.int32) // tl.cdiv(SIZE, BLOCK_X) * BLOCK_Y + tl.arange(0, BLOCK_Y)[:, None]
    xs = tile.to(tl.int32) % tl.cdiv(SIZE, BLOCK_X) * BLOCK_X + tl.arange(0, BLOCK_X)[None, :]
    region = regions + crop * 6
    corner = tl.load(region).to(tl.pointer_type(tl.uint8))
    height, signed_width = tl.load(region + 1).to(tl.int32), tl.load(region + 2).to(tl.int32)
    channel_stride = 1 if IS_USUAL else tl.load(region + 3)
    y_stride, x_stride = tl.load(region + 4), 3 if IS_USUAL else tl.load(region + 5)
    # Outputs beyond the edge repeat the last one, so that their weights do not sum to zero.
    width, columns = tl.abs(signed_width), tl.minimum(xs, SIZE - 1)
    y_centre, y_first, y_taps, y_steepness = _taps(tl.minimum(ys, SIZE - 1), height, SIZE, CUBIC)
    x_centre, x, x_taps, x_steepness = _taps(
        tl.where(signed_width < 0, SIZE - 1 - columns, columns), width, SIZE, CUBIC
    )

    total = tl.zeros([BLOCK_Y, BLOCK_X], tl.float32)
    rgb = [total, total, total]
    while x_taps > 0:
        first = tl.maximum(tl.minimum(x, width - _AT_ONCE), 0)  # At the edge, the four move inwards.
        weights = [_weight(first + tap, x_centre, x_steepness, width, CUBIC) * _ONE for tap in (0, 1, 2, 3)]
        weights = [tl.where(first + tap < x, 0.0, weights[tap]).to(tl.int32) for tap in (0, 1, 2, 3)]
        row_weight = (weights[0] + weights[1] + weights[2] + weights[3]).to(tl.float32)
        y_tap = 0
        while y_tap < y_taps:
            y_weight = _weight(y_first + y_tap, y_centre, y_steepness, height, CUBIC)
            pixels = corner + first.to(tl.int64) * x_stride + tl.minimum(y_first + y_tap, height - 1) * y_stride
            row = [_along_row(pixels + channel * channel_stride, x_stride, weights, IS_USUAL) for channel in (0, 1, 2)]
            rgb = [rgb[channel] + y_weight * row[channel] for channel in (0, 1, 2)]
            total += y_weight * row_weight
            y_tap += 1
        x, x_taps = x + _AT_ONCE, x_taps - _AT_ONCE

    out, inside, share = crops + ((crop * SIZE + ys) * SIZE + xs) * 3, (ys < SIZE) & (xs < SIZE), 1 / total
    for channel in tl.static_range(3):
        tl.store(out + channel, tl.minimum(tl.maximum(rgb[channel] * share + 0.5, 0.0), 255.0).to(tl.uint8), inside)


def _regions(pictures: Sequence[Tensor] | Tensor, boxes: np.ndarray) -> np.ndarray:
    """[V, N, 6]: each box's address, height, width and three strides. A mirrored one's width is negative."""
    if isinstance(pictures, Tensor):
        layouts = np.tile(np.array([pictures.data_ptr(), *pictures.stride()[1:]], np.int64), (len(pictures), 1))
        layouts[:, 0] += pictures.stride(0) * np.arange(len(pictures))
    else:
        layouts = np.array([(picture.data_ptr(), *picture.stride()) for picture in pictures], np.int64)
    address, channel_stride, y_stride, x_stride = layouts.T
    left, top, right, bottom = np.moveaxis(boxes.astype(np.int64), -1, 0)
    corner = address + top * y_stride + np.minimum(left, right) * x_stride
    columns = corner, bottom - top, right - left, channel_stride, y_stride, x_stride
    # `np.stack` keeps the order in which `boxes` lies in memory, and the kernel reads rows.
    return np.ascontiguousarray(np.stack(np.broadcast_arrays(*columns), -1))


def resized_crops(pictures: Sequence[Tensor] | Tensor, boxes: np.ndarray, size: int, interpolation: str) -> Tensor:
    regions = torch.from_numpy(_regions(pictures, boxes))
    _, _, widths, channel_strides, _, x_strides = regions.numpy().T
    is_usual = bool(((abs(widths) >= _AT_ONCE.value) & (channel_strides == 1) & (x_strides == 3)).all())
    if pictures[0].is_cuda:
        regions = regions.pin_memory().to(pictures[0].device, non_blocking=True)
    views, count = boxes.shape[:2]
    crops = buffer(regions, views, count, size, size, 3, dtype=torch.uint8)
    block_y, block_x = 16, block(size, 32)
    programs = views * count * cdiv(size, block_y) * cdiv(size, block_x)
    launch(_crop_kernel, programs, regions, crops, size, interpolation == "bicubic", is_usual, block_y, block_x)
    return crops.movedim(-1, 2)
