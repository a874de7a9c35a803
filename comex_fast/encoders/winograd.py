"""Padded 3 x 3 convolutions by Winograd's minimal filtering (Lavin and Gray 2016), for a CPU in float32.

A tile of m x m outputs takes (m + 2)^2 products in place of 9 m^2, which is a quarter for m = 4. In one dimension,

    y = A^T [(G w) * (B^T x)]

where A and G evaluate polynomials at m + 2 points and B interpolates. Every factor is linear, so the backward pass is
the same chain transposed. Maps are held as [H, W, N, C], where each transform is a matrix product with no copy.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

# With infinity as the last point. These keep float32's largest error near 2e-5 of the output's deviation.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)


def suits(x: Tensor) -> bool:
    """Half precision would spoil the transforms, and a GPU's own convolutions are faster."""
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.device.type == "cpu" and is_float32 and not torch.compiler.is_exporting()


class _Axis(NamedTuple):
    """The transforms along a side of S pixels, which T tiles of P points cover."""

    inputs: Tensor
    """B^T for each tile, [T, P, S]. The padding's columns are left out."""
    outputs: Tensor
    """A for each tile, [T, P, S]"""
    taps: Tensor
    """G, [P, 3]"""


@cache
def _axis(side: int) -> _Axis:
    tile = _tile(side)
    tiles, count = -(-side // tile), tile + 2

    def evaluation(coefficients: int) -> Tensor:
        finite = torch.tensor(_POINTS[: count - 1], dtype=torch.float64)[:, None] ** torch.arange(coefficients)
        return torch.cat([finite, torch.eye(coefficients, dtype=torch.float64)[-1:]])

    inputs, outputs = torch.zeros(2, tiles, count, tiles * tile + 2)
    for number in range(tiles):
        start = number * tile
        inputs[number, :, start : start + count] = evaluation(count).inverse().T
        outputs[number, :, start : start + tile] = evaluation(tile)
    return _Axis(inputs[..., 1 : side + 1], outputs[..., :side], evaluation(3).float())


def _tile(side: int) -> int:
    """The size that covers a side with the fewest points."""
    return min(2, 3, 4, key=lambda tile: -(-side // tile) * (tile + 2))


def _reach(down: Tensor) -> slice:
    """The rows of a map that one row of tiles touches."""
    rows = down.any(0).nonzero()
    return slice(int(rows[0]), int(rows[-1]) + 1)


def _to_points(maps: Tensor, down: Tensor, across: Tensor, points: Tensor) -> None:
    """For one row of tiles: maps [H, W, N, C], down [P, H] and across [T, Q, W] fill points [P * Q, T * N, C]."""
    rows, across = _reach(down), across.transpose(0, 1).flatten(0, 1)
    strip = (down[:, rows] @ maps[rows].flatten(1)).view(len(down), maps.shape[1], -1)
    torch.bmm(across.expand(len(down), -1, -1), strip, out=points.view(len(down), len(across), -1))


def _add_from_points(maps: Tensor, down: Tensor, across: Tensor, points: Tensor) -> None:
    """The transpose of `_to_points`."""
    rows, across = _reach(down), across.transpose(0, 1).flatten(0, 1)
    strip = torch.bmm(across.T.expand(len(down), -1, -1), points.view(len(down), len(across), -1))
    maps[rows].flatten(1).addmm_(down[:, rows].T, strip.flatten(1))


def _filters(weight: Tensor, down: _Axis, across: _Axis) -> Tensor:
    """[K, C, 3, 3] -> [P * Q, K, C]"""
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    return (torch.kron(down.taps, across.taps) @ taps).view(-1, *weight.shape[:2])


def _points_shape(maps: Tensor) -> tuple[int, int, int, int]:
    height, width, images, channels = maps.shape
    down, across = _tile(height), _tile(width)
    return -(-height // down), (down + 2) * (across + 2), -(-width // across) * images, channels


@torch.library.custom_op("comex_fast::convolve", mutates_args=())
def convolve(maps: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """maps [H, W, N, C], weight [K, C, 3, 3] -> [H, W, N, K], and the transformed maps for the backward pass"""
    down, across = _axis(maps.shape[0]), _axis(maps.shape[1])
    filters, points = _filters(weight, down, across), maps.new_empty(_points_shape(maps))
    result = maps.new_zeros(*maps.shape[:3], len(weight))
    for inputs, outputs, own in zip(down.inputs, down.outputs, points, strict=True):
        _to_points(maps, inputs, across.inputs, own)
        _add_from_points(result, outputs, across.outputs, own @ filters.mT)
    return result, points


@torch.library.custom_op("comex_fast::convolve_backward", mutates_args=())
def convolve_backward(grad: Tensor, points: Tensor, weight: Tensor, to_maps: bool) -> tuple[Tensor, Tensor]:
    """The gradients of the maps, which is empty unless `to_maps`, and of the weight."""
    down, across = _axis(grad.shape[0]), _axis(grad.shape[1])
    filters, grad_points = _filters(weight, down, across), grad.new_empty(_points_shape(grad)[1:])
    grad_maps, grad_filters = grad.new_zeros(*grad.shape[:3], weight.shape[1] * to_maps), torch.empty_like(filters)
    for number, (inputs, outputs, own) in enumerate(zip(down.inputs, down.outputs, points, strict=True)):
        _to_points(grad, outputs, across.outputs, grad_points)
        grad_filters.baddbmm_(grad_points.mT, own, beta=min(number, 1))
        if to_maps:
            _add_from_points(grad_maps, inputs, across.inputs, grad_points @ filters)
    taps = torch.kron(down.taps, across.taps).T @ grad_filters.flatten(1)
    return grad_maps, torch.empty_like(weight).copy_(taps.view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1))


@convolve.register_fake
def _(maps: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return maps.new_empty(*maps.shape[:3], len(weight)), maps.new_empty(_points_shape(maps))


@convolve_backward.register_fake
def _(grad: Tensor, points: Tensor, weight: Tensor, to_maps: bool) -> tuple[Tensor, Tensor]:
    return grad.new_empty(*grad.shape[:3], weight.shape[1] * to_maps), torch.empty_like(weight)


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], inputs[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, Tensor]:
    to_maps = ctx.needs_input_grad[0]
    grad_maps, grad_weight = convolve_backward(grad.contiguous(), *ctx.saved_tensors, to_maps)
    return grad_maps if to_maps else None, grad_weight


convolve.register_autograd(_backward, setup_context=_keep)


# A run's cost is that of the direct convolution, so that it is the same on every machine.
@register_flop_formula(torch.ops.comex_fast.convolve)
def _forward_flop(maps: torch.Size, weight: torch.Size, **_: Any) -> int:
    return 2 * maps[:3].numel() * weight.numel()


@register_flop_formula(torch.ops.comex_fast.convolve_backward)
def _backward_flop(grad: torch.Size, points: torch.Size, weight: torch.Size, to_maps: bool, **_: Any) -> int:
    return 2 * grad[:3].numel() * weight.numel() * (1 + to_maps)
