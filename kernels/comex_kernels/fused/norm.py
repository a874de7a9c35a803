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
    launch(_forward_kernel, plan.tiles, x, channels_last(residual), statistics, out, *plan)
    return out, statistics


def _backward_outputs(x: Tensor, out: Tensor | None, *_: Any) -> list[Tensor]:
    return sums.gradient_buffers(x) + ([] if out is None else [activation_buffer(x)])


@torch.library.custom_op("comex::norm_relu_backward", mutates_args=())
def backward(
    x: Tensor, out: Tensor | None, statistics: Tensor, grad: Tensor, other_grad: Tensor | None, epsilon: float
) -> list[Tensor]:
    """The gradients of x, the weight, the bias, and the residual if `out` is given."""
    outputs = _backward_outputs(x, out)
    x, out, grad, other_grad = map(channels_last, (x, out, grad, other_grad))
    gated, plan = None if out is None else outputs[3], Tiling.of(x, _TILE)
    slopes = sums.sum_gradient(grad, other_grad, x, out, statistics, gated, outputs[1:3], epsilon, plan.pixels)
    passed = grad if gated is None else gated
    launch(_backward_kernel, plan.tiles, passed, x, statistics, slopes, outputs[0], gated is not None, *plan)
    return outputs


forward.register_fake(_forward_outputs)
backward.register_fake(_backward_outputs)


class _NormRelu(torch.autograd.Function):
    """A custom op may not return two views of one tensor, and a Function may."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, epsilon: float
    ) -> tuple[Tensor, ...]:
        out, statistics = forward(x, residual, weight, bias, epsilon)
        ctx.save_for_backward(x, statistics, *([] if residual is None else [out]))
        ctx.mark_non_differentiable(statistics)
        ctx.epsilon = epsilon
        return (statistics, out) if residual is None else (statistics, out, out.view_as(out))

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor, other_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        x, statistics, *out = ctx.saved_tensors
        grads = backward(x, out[0] if out else None, statistics, grad, other_grad, ctx.epsilon)
        return grads[0], grads[3] if out else None, grads[1], grads[2], None


def norm_relu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    return norm_add_relu(x, None, norm)[0]


def norm_add_relu(x: Tensor, residual: Tensor | None, norm: nn.BatchNorm2d) -> tuple[Tensor, ...]:
    outputs = _NormRelu.apply(x, residual, norm.weight, norm.bias, norm.eps)
    sums.update_running(norm, outputs[0], x)
    return outputs[1:]
