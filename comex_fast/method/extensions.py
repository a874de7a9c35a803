"""The functions that a Python caller may add to discovery, and what they are given."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from comex_fast.errors import InputError


class Batch(NamedTuple):
    """One step of discovery. The first `len(labels)` rows are the labelled ones."""

    features: Tensor
    """[V, N, D]: the encoder's output, after any whitening."""
    logits: Tensor
    """[H, V, N, Cb + Cn]: the class experts' cosines, or without them the novel-batch expert's."""
    labels: Tensor
    """[Nb]"""
    indices: Tensor
    """[N]: each row's place among the labelled images or among the unlabelled ones."""
    epoch: Tensor
    """[], counted from 0."""
    projections: Tensor
    """[H, V, N, P]: the unit vectors that gave the novel logits."""


BatchFunction = Callable[[Batch], Tensor]


class Extensions(NamedTuple):
    extra_loss: BatchFunction | None = None
    targets: BatchFunction | None = None

    @property
    def are_used(self) -> bool:
        return self.extra_loss is not None or self.targets is not None

    def parameters(self) -> list[nn.Parameter]:
        modules = (function for function in self if isinstance(function, nn.Module))
        return list(dict.fromkeys(own for module in modules for own in module.parameters() if own.requires_grad))


def as_scalar(extra_loss: object) -> Tensor:
    if not (isinstance(extra_loss, Tensor) and extra_loss.numel() == 1):
        raise InputError(f"extra_loss must return a tensor with one number, not {_described(extra_loss)}")
    return extra_loss.reshape(())


def as_targets(given: object, like: Tensor) -> Tensor:
    """Cluster numbers [Nn], or shares that broadcast to the method's own targets [..., Nn, Cn], in their shape."""
    rows, clusters = like.shape[-2:]
    if isinstance(given, Tensor) and given.shape == (rows,) and not given.is_floating_point():
        given = one_hot(given.long(), clusters)
    if isinstance(given, Tensor) and like.ndim == 2 and given.ndim in (3, 4) and given.is_floating_point():
        given = given.flatten(0, -3).mean(0)  # Stored targets are the same for every head and view.
    axes = zip(given.shape[::-1], like.shape[::-1], strict=False) if isinstance(given, Tensor) else ()
    fits = isinstance(given, Tensor) and given.shape[-2:] == (rows, clusters) and given.ndim <= like.ndim
    if not (isinstance(given, Tensor) and fits and all(size in (1, wanted) for size, wanted in axes)):
        wanted = f"cluster numbers [{rows}], or shares [{rows}, {clusters}] or {list(like.shape)}"
        raise InputError(f"targets must return {wanted}, not {_described(given)}")
    return torch.broadcast_to(given.detach().to(like), like.shape).contiguous()


def _described(value: object) -> object:
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__
