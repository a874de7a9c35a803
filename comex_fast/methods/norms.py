"""Two norms with their derivatives written out, in a third of the operations that autograd would take."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from comex_kernels.plain import NORM_FLOOR


class Unit(torch.autograd.Function):
    """L2 normalisation over the last axis."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        norms = vector_norm(vectors, dim=-1, keepdim=True).clamp_min(NORM_FLOOR)
        units = vectors / norms
        ctx.save_for_backward(units, norms)
        return units

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        units, norms = ctx.saved_tensors
        return torch.addcmul(grad, units, (grad * units).sum(-1, keepdim=True), value=-1) / norms


class SummedNorms(torch.autograd.Function):
    """A weighted sum of whole tensors' Frobenius norms: `apply(weights, *tensors)`."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, *tensors: Tensor) -> Tensor:
        norms = torch.stack([vector_norm(tensor) for tensor in tensors])
        ctx.save_for_backward(weights / norms.clamp_min(NORM_FLOOR), *tensors)
        return (weights * norms).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slopes, *tensors = ctx.saved_tensors
        return None, *(slope * tensor for slope, tensor in zip(grad * slopes, tensors, strict=True))
