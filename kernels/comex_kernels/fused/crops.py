"""Resized crops of a whole batch of pictures in one launch, read from wherever each picture lies."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from comex_kernels.fused import tiles
from comex_kernels.fused.launch import STREAMING_REGISTERS, block, buffer, launch


@triton.jit
def _taps(positions: tl.tensor, length: tl.tensor, SIZE: tl.constexpr, CUBIC: tl.constexpr) -> tl.tuple:
    """Along one axis: each output's centre and first source pixel, the most taps of any, and the filter's stretch."""
    scale = length.to(tl.float32) / SIZE
    stretch = tl.maximum(scale, 1.0)
    support = (2.0 if CUBIC else 1.0) * stretch
    centre = (positions.to(tl.float32) + 0.5) * scale
    first = tl.maximum(tl.floor(centre - support + 0.5), 0.0).to(tl.int32)
    return centre, first, tl.ceil(2 * support).to(tl.int32), stretch


@triton.jit
def _weight(
    source: tl.tensor, centre: tl.tensor, stretch: tl.tensor, length: tl.tensor, CUBIC: tl.constexpr
) -> tl.tensor:
    """Pillow's triangle, or its cubic with a = -0.5. Pixels beyond the box count for nothing."""
    x = tl.abs(source.to(tl.float32) + 0.5 - centre) / stretch
    if CUBIC:
        near = (1.5 * x - 2.5) * x * x + 1
        far = ((-0.5 * x + 2.5) * x - 4) * x + 2
        weight = tl.where(x < 1, near, tl.where(x < 2, far, 0.0))
    else:
        weight = tl.maximum(1 - x, 0.0)
    return tl.where(source < length, weight, 0.0)


@triton.jit
def _to_level(total: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(total / weights + 0.5, 0.0), 255.0).to(tl.uint8)


@triton.jit
def _crop_kernel(
    regions: tl.tensor, crops: tl.tensor,
    SIZE: tl.constexpr, CUBIC: tl.constexpr, BLOCK_Y: tl.constexpr, BLOCK_X: tl.constexpr,
) -> None:  # fmt: skip
    crop, tile = tiles.split(tl.program_id(0), tl.cdiv(SIZE, BLOCK_Y) * tl.cdiv(SIZE, BLOCK_X))
    ys = tiles.span(tile // tl.cdiv(SIZE, BLOCK_X) * BLOCK_Y, BLOCK_Y)[:, None]
    xs = tiles.span(tile % tl.cdiv(SIZE, BLOCK_X) * BLOCK_X, BLOCK_X)[None, :]
    region = regions + crop * 6
    corner = tl.load(region).to(tl.pointer_type(tl.uint8))
    height, width = tl.load(region + 1).to(tl.int32), tl.load(region + 2).to(tl.int32)
    channel_stride, y_stride, x_stride = tl.load(region + 3), tl.load(region + 4), tl.load(region + 5)
    # Outputs beyond the edge repeat the last one, so that their weights do not sum to zero.
    y_centre, y_first, y_taps, y_stretch = _taps(tl.minimum(ys, SIZE - 1), height, SIZE, CUBIC)
    x_centre, x_first, x_taps, x_stretch = _taps(tl.minimum(xs, SIZE - 1), width, SIZE, CUBIC)

    red = tl.zeros([BLOCK_Y, BLOCK_X], tl.float32)
    green, blue, weights = red, red, red
    y_tap = 0
    while y_tap < y_taps:
        y_weight = _weight(y_first + y_tap, y_centre, y_stretch, height, CUBIC)
        rows = corner + tl.minimum(y_first + y_tap, height - 1) * y_stride
        x_tap = 0
        while x_tap < x_taps:
            weight = y_weight * _weight(x_first + x_tap, x_centre, x_stretch, width, CUBIC)
            pixels = rows + tl.minimum(x_first + x_tap, width - 1) * x_stride
            red += weight * tl.load(pixels).to(tl.float32)
            green += weight * tl.load(pixels + channel_stride).to(tl.float32)
            blue += weight * tl.load(pixels + 2 * channel_stride).to(tl.float32)
            weights += weight
            x_tap += 1
        y_tap += 1

    out, inside = crops + ((crop * SIZE + ys) * SIZE + xs) * 3, (ys < SIZE) & (xs < SIZE)
    tl.store(out, _to_level(red, weights), mask=inside)
    tl.store(out + 1, _to_level(green, weights), mask=inside)
    tl.store(out + 2, _to_level(blue, weights), mask=inside)


def _regions(pictures: Sequence[Tensor] | Tensor, boxes: np.ndarray) -> np.ndarray:
    """[V, N, 6]: each box's address, height, width and three strides. A mirrored one is read from right to left."""
    if isinstance(pictures, Tensor):
        layouts = np.tile(np.array([pictures.data_ptr(), *pictures.stride()[1:]], np.int64), (len(pictures), 1))
        layouts[:, 0] += pictures.stride(0) * np.arange(len(pictures))
    else:
        layouts = np.array([(picture.data_ptr(), *picture.stride()) for picture in pictures], np.int64)
    address, channel_stride, y_stride, x_stride = layouts.T
    left, top, right, bottom = np.moveaxis(boxes.astype(np.int64), -1, 0)
    mirrored = left > right
    corner = address + top * y_stride + (left - mirrored) * x_stride
    columns = corner, bottom - top, abs(right - left), channel_stride, y_stride, np.where(mirrored, -x_stride, x_stride)
    # `np.stack` keeps the order in which `boxes` lies in memory, and the kernel reads rows.
    return np.ascontiguousarray(np.stack(np.broadcast_arrays(*columns), -1))


def resized_crops(pictures: Sequence[Tensor] | Tensor, boxes: np.ndarray, size: int, interpolation: str) -> Tensor:
    regions = torch.from_numpy(_regions(pictures, boxes))
    if pictures[0].is_cuda:
        regions = regions.pin_memory().to(pictures[0].device, non_blocking=True)
    views, count = boxes.shape[:2]
    crops = buffer(regions, views, count, size, size, 3, dtype=torch.uint8)
    block_y, block_x = block(size, 16, least=1), block(size, 32, least=1)
    programs = views * count * triton.cdiv(size, block_y) * triton.cdiv(size, block_x)
    launch(
        _crop_kernel,
        programs,
        regions,
        crops,
        size,
        interpolation == "bicubic",
        block_y,
        block_x,
        num_warps=8,  # Two pixels for each thread. Four would spill registers.
        maxnreg=STREAMING_REGISTERS,
    )
    return crops.movedim(-1, 2)
