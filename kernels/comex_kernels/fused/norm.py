"""Batch norm, an optional residual and the ReLU. Neither the normalised value nor the ReLU's mask is stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from comex_kernels.fused import channel_sums as sums
from comex_kernels.fused import tiles
from comex_kernels.fused.channel_sums import Tiling, activation_buffer, channels_last
from comex_kernels.fused.launch import buffer, launch

_TILE = 4096


@triton.jit
def _forward_kernel(
    x: tl.tensor, residual: tl.tensor, statistics: tl.tensor, out: tl.tensor,
    M: tl.constexpr, C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    rows, channels = tiles.place(tl.program_id(0), C, BLOCK_M, BLOCK_C)
    value = sums.normalise(sums.read(x, rows, channels, M, C), statistics, channels, C)
    if residual is not None:
        value += sums.read(residual, rows, channels, M, C)
    tiles.store(out, 0, rows, channels, M, C, tl.where(value < 0, 0.0, value))  # NaN stays NaN, as in torch.


@triton.jit
def _backward_kernel(
    grad: tl.tensor, x: tl.tensor, statistics: tl.tensor, slopes: tl.tensor, x_grad: tl.tensor, IS_GATED: tl.constexpr,
    M: tl.constexpr, C: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    rows, channels = tiles.place(tl.program_id(0), C, BLOCK_M, BLOCK_C)
    values, passed = sums.read(x, rows, channels, M, C), sums.read(grad, rows, channels, M, C)
    if not IS_GATED:
        passed = tl.where(sums.normalise(values, statistics, channels, C) <= 0, 0.0, passed)
    tiles.store(x_grad, 0, rows, channels, M, C, sums.input_grad(passed, values, statistics, slopes, channels, C))


def _forward_outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return activation_buffer(x), buffer(x, 4, x.shape[1])


@torch.library.custom_op("comex::norm_relu", mutates_args=())
def forward(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result and the batch's statistics."""
    out, statistics = _forward_outputs(x)
    x, plan = channels_last(x), Tiling.of(x, _TILE)
    sums.fill_statistics(statistics, x, weight, bias, epsilon)
    residual = None if residual is None else channels_last(residual)
    launch(_forward_kernel, plan.tiles, x, residual, statistics, out, *plan)
    return out, statistics


@torch.library.custom_op("comex::norm_relu_backward", mutates_args=())
def backward(x: Tensor, statistics: Tensor, grad: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias."""
    x_grad, weight_grad, bias_grad = sums.gradient_buffers(x)
    x, grad, plan = channels_last(x), channels_last(grad), Tiling.of(x, _TILE)
    slopes = sums.sum_gradient(
        (grad, None), x, None, statistics, epsilon, plan.pixels,
        gated_grad=None, weight_grad=weight_grad, bias_grad=bias_grad,
    )  # fmt: skip
    launch(_backward_kernel, plan.tiles, grad, x, statistics, slopes, x_grad, False, *plan)
    return x_grad, weight_grad, bias_grad


def _add_backward_outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return activation_buffer(x), *sums.gradient_buffers(x)


@torch.library.custom_op("comex::norm_add_relu_backward", mutates_args=())
def add_backward(
    x: Tensor, out: Tensor, statistics: Tensor, grad: Tensor, other_grad: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, the residual, the weight and the bias."""
    x_grad, residual_grad, weight_grad, bias_grad = _add_backward_outputs(x)
    x, plan = channels_last(x), Tiling.of(x, _TILE)
    slopes = sums.sum_gradient(
        (channels_last(grad), channels_last(other_grad)), x, channels_last(out), statistics, epsilon, plan.pixels,
        gated_grad=residual_grad, weight_grad=weight_grad, bias_grad=bias_grad,
    )  # fmt: skip
    launch(_backward_kernel, plan.tiles, residual_grad, x, statistics, slopes, x_grad, True, *plan)
    return x_grad, residual_grad, weight_grad, bias_grad


forward.register_fake(_forward_outputs)
backward.register_fake(sums.gradient_buffers)
add_backward.register_fake(_add_backward_outputs)


class _NormRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        out, statistics = forward(x, None, weight, bias, epsilon)
        ctx.save_for_backward(x, statistics)
        ctx.mark_non_differentiable(statistics)
        ctx.epsilon = epsilon
        return out, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *backward(*ctx.saved_tensors, grad, ctx.epsilon), None


class _NormAddRelu(torch.autograd.Function):
    """A custom op may not return two views of one tensor, and a Function may."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, statistics = forward(x, residual, weight, bias, epsilon)
        ctx.save_for_backward(x, out, statistics)
        ctx.mark_non_differentiable(statistics)
        ctx.epsilon = epsilon
        return out, out.view_as(out), statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, other_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *add_backward(*ctx.saved_tensors, grad, other_grad, ctx.epsilon), None


def norm_relu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    out, statistics = _NormRelu.apply(x, norm.weight, norm.bias, norm.eps)
    sums.update_running(norm, statistics, x)
    return out


def norm_add_relu(x: Tensor, residual: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    out, again, statistics = _NormAddRelu.apply(x, residual, norm.weight, norm.bias, norm.eps)
    sums.update_running(norm, statistics, x)
    return out, again
