"""Batch norm, ReLU and the 3 x 3 max-pool of stride 2. Nothing of the input's size is stored but its gradient.

The forward pass keeps each window's winner: its place as one byte, and its value before the norm. Only winners have a
gradient from above, so the norm's sums need a pass over those alone.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from comex_kernels.fused import channel_sums as sums
from comex_kernels.fused import tiles
from comex_kernels.fused.channel_sums import Tiling, activation_buffer, channels_last
from comex_kernels.fused.launch import buffer, launch

_TILE = 1024


@triton.jit
def _locate(windows: tl.tensor, H: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    """The row and column of each window's centre in its image, and that pixel's number in the batch."""
    across, down = (W + 1) // 2, (H + 1) // 2
    row, column = windows // across % down * 2, windows % across * 2
    return row, column, (windows // (across * down) * H + row) * W + column


@triton.jit
def _cells(matrix: tl.tensor, rows: tl.tensor, is_there: tl.tensor, channels: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Pointers to a tile of a matrix with C columns, and their mask."""
    return matrix + rows[:, None] * C + channels[None, :], is_there[:, None] & (channels[None, :] < C)


@triton.jit
def _forward_kernel(
    x: tl.tensor, statistics: tl.tensor, out: tl.tensor, winners: tl.tensor, places: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, M: tl.constexpr, C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    windows, channels = tiles.place(tl.program_id(0), C, BLOCK_M, BLOCK_C)
    row, column, centre = _locate(windows, H, W)
    scale = sums.per_channel(statistics, sums.SCALE, channels, C)
    shift = sums.per_channel(statistics, sums.SHIFT, channels, C)

    best = tl.full([BLOCK_M, BLOCK_C], -float("inf"), tl.float32)
    winner = tl.zeros([BLOCK_M, BLOCK_C], tl.float32)
    place = tl.zeros([BLOCK_M, BLOCK_C], tl.int32)
    for dy in tl.static_range(-1, 2):
        for dx in tl.static_range(-1, 2):
            is_there = (windows < M) & (row + dy >= 0) & (row + dy < H) & (column + dx >= 0) & (column + dx < W)
            pointers, mask = _cells(x, centre + (dy * W + dx), is_there, channels, C)
            value = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
            normalised = value * scale + shift
            # As in torch, the first of equals wins, and NaN beats everything.
            wins = mask & ((normalised > best) | (normalised != normalised))
            best = tl.where(wins, normalised, best)
            winner = tl.where(wins, value, winner)
            place = tl.where(wins, 3 * dy + dx, place)
    tiles.store(out, 0, windows, channels, M, C, tl.where(best < 0, 0.0, best))
    tiles.store(winners, 0, windows, channels, M, C, winner)
    tiles.store(places, 0, windows, channels, M, C, place.to(tl.int8))


@triton.jit
def _backward_kernel(
    grad: tl.tensor, places: tl.tensor, x: tl.tensor, statistics: tl.tensor, slopes: tl.tensor, x_grad: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, M: tl.constexpr, C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Each window writes the 2 x 2 pixels from its centre on, and gathers from the windows that they lie in."""
    windows, channels = tiles.place(tl.program_id(0), C, BLOCK_M, BLOCK_C)
    row, column, centre = _locate(windows, H, W)
    for dy in tl.static_range(2):
        for dx in tl.static_range(2):
            passed = tl.zeros([BLOCK_M, BLOCK_C], tl.float32)
            for down in tl.static_range(dy + 1):
                for across in tl.static_range(dx + 1):
                    is_window = (windows < M) & (row + 2 * down < H) & (column + 2 * across < W)
                    neighbours = windows + (down * ((W + 1) // 2) + across)
                    pointers, mask = _cells(places, neighbours, is_window, channels, C)
                    won = tl.load(pointers, mask=mask, other=0) == 3 * (dy - 2 * down) + (dx - 2 * across)
                    pointers, mask = _cells(grad, neighbours, is_window, channels, C)
                    passed += tl.where(won, tl.load(pointers, mask=mask, other=0.0).to(tl.float32), 0.0)

            is_pixel = (windows < M) & (row + dy < H) & (column + dx < W)
            pointers, mask = _cells(x, centre + (dy * W + dx), is_pixel, channels, C)
            value = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
            pointers, mask = _cells(x_grad, centre + (dy * W + dx), is_pixel, channels, C)
            tl.store(pointers, sums.input_grad(passed, value, statistics, slopes, channels, C), mask=mask)


def _forward_outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count, channels, height, width = x.shape
    pooled = count, channels, (height + 1) // 2, (width + 1) // 2
    places = activation_buffer(x, *pooled, dtype=torch.int8)
    return activation_buffer(x, *pooled), activation_buffer(x, *pooled), places, buffer(x, 4, channels)


@torch.library.custom_op("comex::norm_relu_pool", mutates_args=())
def forward(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result; each winner's value, and its place as 3 dy + dx from the centre; and the batch's statistics."""
    out, winners, places, statistics = _forward_outputs(x)
    x, plan = channels_last(x), Tiling.of(out, _TILE)
    sums.fill_statistics(statistics, x, weight, bias, epsilon)
    launch(_forward_kernel, plan.tiles, x, statistics, out, winners, places, *x.shape[2:], *plan)
    return out, winners, places, statistics


@torch.library.custom_op("comex::norm_relu_pool_backward", mutates_args=())
def backward(
    x: Tensor, winners: Tensor, places: Tensor, statistics: Tensor, grad: Tensor, other_grad: Tensor, epsilon: float
) -> list[Tensor]:
    """The gradients of x, the weight and the bias."""
    x_grad, *parameter_grads = outputs = sums.gradient_buffers(x)
    x, winners, places, grad, other_grad = map(channels_last, (x, winners, places, grad, other_grad))
    gated, plan = activation_buffer(winners), Tiling.of(winners, _TILE)
    pixels = x.numel() // plan.channels
    slopes = sums.sum_gradient(grad, other_grad, winners, None, statistics, gated, parameter_grads, epsilon, pixels)
    launch(_backward_kernel, plan.tiles, gated, places, x, statistics, slopes, x_grad, *x.shape[2:], *plan)
    return outputs


forward.register_fake(_forward_outputs)
backward.register_fake(sums.gradient_buffers)


class _NormReluPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
        out, winners, places, statistics = forward(x, weight, bias, epsilon)
        ctx.save_for_backward(x, winners, places, statistics)
        ctx.mark_non_differentiable(statistics)
        ctx.epsilon = epsilon
        return out, out.view_as(out), statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, other_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(*ctx.saved_tensors, grad, other_grad, ctx.epsilon), None


def norm_relu_pool(x: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    out, again, statistics = _NormReluPool.apply(x, norm.weight, norm.bias, norm.eps)
    sums.update_running(norm, statistics, x)
    return out, again
