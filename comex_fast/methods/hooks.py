"""The functions that a Python caller may add to any method."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from comex_fast.errors import InputError
from comex_fast.methods.batch import Batch

BatchFunction = Callable[[Batch], Tensor]


class Hooks(NamedTuple):
    extra_loss: BatchFunction | None = None
    targets: BatchFunction | None = None


def as_scalar(loss: object, source: str) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise InputError(f"{source} must return a tensor with one number, not {_described(loss)}")
    return loss.reshape(()) if loss.ndim else loss


def as_targets(answer: object, like: Tensor | None) -> Tensor:
    """Cluster numbers [Nn], or shares that broadcast to the method's own targets [..., Nn, Cn], in their shape."""
    if like is None:
        raise InputError("targets would have no effect, because this method has none to replace")
    rows, clusters = like.shape[-2:]
    if isinstance(answer, Tensor) and answer.shape == (rows,) and not answer.is_floating_point():
        answer = one_hot(answer.long(), clusters)
    if isinstance(answer, Tensor) and like.ndim == 2 and answer.ndim in (3, 4) and answer.is_floating_point():
        answer = answer.flatten(0, -3).mean(0)  # Stored targets are the same for every head and view.
    axes = zip(answer.shape[::-1], like.shape[::-1], strict=False) if isinstance(answer, Tensor) else ()
    fits = isinstance(answer, Tensor) and answer.shape[-2:] == (rows, clusters) and answer.ndim <= like.ndim
    if not (isinstance(answer, Tensor) and fits and all(size in (1, wanted) for size, wanted in axes)):
        wanted = f"cluster numbers [{rows}], or shares [{rows}, {clusters}] or {list(like.shape)}"
        raise InputError(f"targets must return {wanted}, not {_described(answer)}")
    return torch.broadcast_to(answer.detach().to(like), like.shape).contiguous()


def _described(value: object) -> object:
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__
