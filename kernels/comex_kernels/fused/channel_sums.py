"""The two reductions of batch norm: the statistics going forward, and the gradient's sums going back.

A channels-last activation is a matrix of M pixels by C channels. About 800 programs each sum a run of its rows,
and a second launch adds their parts in a fixed order, so results are deterministic.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from comex_kernels.fused import tiles
from comex_kernels.fused.launch import block, buffer, cdiv, launch

# The rows of `statistics` [4, C]. The normalised value is `x * scale + shift`.
MEAN, VARIANCE, SCALE, SHIFT = (tl.constexpr(row) for row in range(4))
# The rows of `slopes` [2, C]. The gradient of x is `scale * grad + slope * x + intercept`.
SLOPE, INTERCEPT = (tl.constexpr(row) for row in range(2))
# One wave on an H100's 132 multiprocessors, each of which has the registers for six of these programs.
_PROGRAMS = 6 * 132
_PARTS_AT_ONCE = tl.constexpr(256)
_FINAL_CHANNELS = tl.constexpr(8)


@triton.jit
def per_channel(table: tl.tensor, ROW: tl.constexpr, channels: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """[1, channels] from one row of a table [rows, C]."""
    return tl.load(table + ROW * C + channels, mask=channels < C, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _store_row(table: tl.tensor, row: tl.tensor, channels: tl.tensor, values: tl.tensor, C: tl.constexpr) -> None:
    tl.store(table + row * C + channels[None, :], values, mask=channels[None, :] < C)


@triton.jit
def normalise(x: tl.tensor, statistics: tl.tensor, channels: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return x * per_channel(statistics, SCALE, channels, C) + per_channel(statistics, SHIFT, channels, C)


@triton.jit
def read(matrix: tl.tensor, rows: tl.tensor, channels: tl.tensor, M: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return tiles.load_dense(matrix, 0, rows, channels, M, C).to(tl.float32)


@triton.jit
def input_grad(
    grad: tl.tensor, x: tl.tensor, statistics: tl.tensor, slopes: tl.tensor, channels: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The gradient of x, from that of its normalised value."""
    through_statistics = x * per_channel(slopes, SLOPE, channels, C) + per_channel(slopes, INTERCEPT, channels, C)
    return grad * per_channel(statistics, SCALE, channels, C) + through_statistics


@triton.jit
def _add_parts(parts: tl.tensor, channels: tl.tensor, PARTS: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """[2, PARTS, C] -> two of [1, channels]"""
    first = tl.zeros([_PARTS_AT_ONCE, _FINAL_CHANNELS], tl.float32)
    second = first
    for start in range(0, PARTS, _PARTS_AT_ONCE):
        first += tiles.load_dense(parts, 0, tiles.span(start, _PARTS_AT_ONCE), channels, PARTS, C)
        second += tiles.load_dense(parts, 1, tiles.span(start, _PARTS_AT_ONCE), channels, PARTS, C)
    return tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True)


@triton.jit
def _moments_kernel(
    x: tl.tensor, parts: tl.tensor, M: tl.constexpr, C: tl.constexpr,
    PARTS: tl.constexpr, RUN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Sums of x and its square. They are taken about the first pixel, so that a large mean costs no digits."""
    part, column = tiles.split(tl.program_id(0), tl.cdiv(C, BLOCK_C))
    channels = tiles.span(column * BLOCK_C, BLOCK_C)
    origin = per_channel(x, 0, channels, C)
    total = tl.zeros([BLOCK_M, BLOCK_C], tl.float32)
    squares = total
    for start in range(0, RUN, BLOCK_M):
        rows = tiles.span(part * RUN + start, BLOCK_M)
        offset = tl.where(rows[:, None] < M, read(x, rows, channels, M, C) - origin, 0.0)
        total += offset
        squares += offset * offset
    _store_row(parts, part, channels, tl.sum(total, 0, keep_dims=True), C)
    _store_row(parts, PARTS + part, channels, tl.sum(squares, 0, keep_dims=True), C)


@triton.jit
def _statistics_kernel(
    origin: tl.tensor, parts: tl.tensor, weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, epsilon: float,
    M: tl.constexpr, C: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    channels = tiles.span(tl.program_id(0) * _FINAL_CHANNELS, _FINAL_CHANNELS)
    total, squares = _add_parts(parts, channels, PARTS, C)
    offset = total * (1 / M)
    mean = per_channel(origin, 0, channels, C) + offset
    variance = squares * (1 / M) - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)
    scale = per_channel(weight, 0, channels, C) / tl.sqrt(variance + epsilon)
    _store_row(statistics, MEAN, channels, mean, C)
    _store_row(statistics, VARIANCE, channels, variance, C)
    _store_row(statistics, SCALE, channels, scale, C)
    _store_row(statistics, SHIFT, channels, per_channel(bias, 0, channels, C) - mean * scale, C)


@triton.jit
def _grad_sums_kernel(
    grad: tl.tensor, other_grad: tl.tensor, x: tl.tensor, out: tl.tensor, statistics: tl.tensor,
    gated_grad: tl.tensor, parts: tl.tensor, M: tl.constexpr, C: tl.constexpr,
    PARTS: tl.constexpr, RUN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Sums of the gradient that passes the ReLU, and of its product with the centred x."""
    part, column = tiles.split(tl.program_id(0), tl.cdiv(C, BLOCK_C))
    channels = tiles.span(column * BLOCK_C, BLOCK_C)
    mean = per_channel(statistics, MEAN, channels, C)
    scale, shift = per_channel(statistics, SCALE, channels, C), per_channel(statistics, SHIFT, channels, C)
    total = tl.zeros([BLOCK_M, BLOCK_C], tl.float32)
    products = total
    for start in range(0, RUN, BLOCK_M):
        rows = tiles.span(part * RUN + start, BLOCK_M)
        values, passed = read(x, rows, channels, M, C), read(grad, rows, channels, M, C)
        if other_grad is not None:
            passed += read(other_grad, rows, channels, M, C)
        activation = values * scale + shift if out is None else read(out, rows, channels, M, C)
        passed = tl.where(activation <= 0, 0.0, passed)
        if gated_grad is not None:
            tiles.store(gated_grad, 0, rows, channels, M, C, passed)
        total += passed
        products += passed * (values - mean)
    _store_row(parts, part, channels, tl.sum(total, 0, keep_dims=True), C)
    _store_row(parts, PARTS + part, channels, tl.sum(products, 0, keep_dims=True), C)


# Batch norm is y = scale * (x - mean) + bias, with scale = weight / sqrt(spread), over M pixels. With g as the gradient
# that passes the ReLU, T = sum(g) and P = sum(g * (x - mean)),
#     d bias = T,    d weight = P / sqrt(spread),    dx = scale * (g - T / M - (x - mean) * P / (M * spread))
# So beside scale * g, dx is a line in x. The backward kernels of `norm` and `norm_pool` apply it.
@triton.jit
def _slopes_kernel(
    parts: tl.tensor, statistics: tl.tensor, weight_grad: tl.tensor, bias_grad: tl.tensor, slopes: tl.tensor,
    epsilon: float, PIXELS: tl.constexpr, C: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    channels = tiles.span(tl.program_id(0) * _FINAL_CHANNELS, _FINAL_CHANNELS)
    total, products = _add_parts(parts, channels, PARTS, C)
    spread = per_channel(statistics, VARIANCE, channels, C) + epsilon
    scale = per_channel(statistics, SCALE, channels, C)
    slope = -scale * products * (1 / PIXELS) / spread
    intercept = -scale * total * (1 / PIXELS) - slope * per_channel(statistics, MEAN, channels, C)
    _store_row(weight_grad, 0, channels, products / tl.sqrt(spread), C)
    _store_row(bias_grad, 0, channels, total, C)
    _store_row(slopes, SLOPE, channels, slope, C)
    _store_row(slopes, INTERCEPT, channels, intercept, C)


class Tiling(NamedTuple):
    """How programs cover a matrix of pixels by channels."""

    pixels: int
    channels: int
    block_m: int
    block_c: int

    @classmethod
    def of(cls, activation: Tensor, cells: int) -> "Tiling":
        """Tiles of about `cells` numbers."""
        channels = activation.shape[1]
        pixels, block_c = activation.numel() // channels, block(channels, 64, least=1)
        return cls(pixels, channels, block(pixels, cells // block_c, least=1), block_c)

    @property
    def columns(self) -> int:
        return cdiv(self.channels, self.block_c)

    @property
    def tiles(self) -> int:
        return cdiv(self.pixels, self.block_m) * self.columns

    @property
    def run(self) -> int:
        """The rows that one program of a reduction sums."""
        return cdiv(self.tiles, _PROGRAMS) * self.block_m

    @property
    def parts(self) -> int:
        return cdiv(self.pixels, self.run)


def channels_last(activation: Tensor | None) -> Any:
    return None if activation is None else activation.contiguous(memory_format=torch.channels_last)


def activation_buffer(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Channels-last memory of `like`'s shape, or of another [N, C, H, W]."""
    count, channels, height, width = shape or like.shape
    return buffer(like, count, height, width, channels, dtype=dtype or like.dtype).permute(0, 3, 1, 2)


def gradient_buffers(x: Tensor, *_: object) -> list[Tensor]:
    """For x, the weight and the bias."""
    return [activation_buffer(x), buffer(x, x.shape[1]), buffer(x, x.shape[1])]


def fill_statistics(statistics: Tensor, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
    plan = Tiling.of(x, 2048)
    parts, sizes = buffer(x, 2, plan.parts, plan.channels), (plan.pixels, plan.channels, plan.parts)
    launch(_moments_kernel, plan.parts * plan.columns, x, parts, *sizes, plan.run, plan.block_m, plan.block_c)
    programs = cdiv(plan.channels, _FINAL_CHANNELS.value)
    origin, weight, bias = x[0, :, 0, 0], weight.contiguous(), bias.contiguous()
    launch(_statistics_kernel, programs, origin, parts, weight, bias, statistics, epsilon, *sizes)


def sum_gradient(
    grad: Tensor, other_grad: Tensor | None, x: Tensor, out: Tensor | None, statistics: Tensor,
    gated_grad: Tensor | None, parameter_grads: list[Tensor], epsilon: float, pixels: int,
) -> Tensor:  # fmt: skip
    """Fill `gated_grad` and the gradients of the weight and the bias, and return `slopes`.

    The ReLU was open where `out` is positive, or without it, where x normalises to a positive value. The statistics
    were taken over `pixels`, which is more than x has after pooling.
    """
    plan = Tiling.of(x, 1024)
    parts, slopes = buffer(x, 2, plan.parts, plan.channels), buffer(x, 2, plan.channels)
    launch(
        _grad_sums_kernel, plan.parts * plan.columns, grad, other_grad, x, out, statistics, gated_grad, parts,
        plan.pixels, plan.channels, plan.parts, plan.run, plan.block_m, plan.block_c,
    )  # fmt: skip
    programs, sizes = cdiv(plan.channels, _FINAL_CHANNELS.value), (pixels, plan.channels, plan.parts)
    launch(_slopes_kernel, programs, parts, statistics, *parameter_grads, slopes, epsilon, *sizes)
    return slopes


@torch.no_grad()
def update_running(norm: nn.BatchNorm2d, statistics: Tensor, x: Tensor) -> None:
    """Move the module's averages towards this batch's mean and unbiased variance."""
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None and norm.momentum is not None
    mean, variance, _, _ = statistics.to(norm.running_mean.dtype)
    pixels = x.numel() // norm.num_features
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * (pixels / (pixels - 1)), norm.momentum)
    norm.num_batches_tracked.add_(1)
