"""Lets `auto` time a head op's kernels against its torch twin on the card, once for each shape, and run the faster."""

from collections.abc import Callable, Hashable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from comex_kernels import plain, timing
from comex_kernels.backends import Backend

winners: dict[Hashable, ModuleType] = {}


def run(backend: Backend, selected: ModuleType, name: str, *args: Any) -> Tensor:
    """The op of this name from the `selected` module, unless torch has proved faster. A trace cannot be timed."""
    if backend != "auto" or selected is plain or torch.compiler.is_compiling():
        return getattr(selected, name)(*args)
    # Whether gradients are wanted stays out of the key, so that a recomputed forward pass repeats the first.
    key = name, timing.signature(*args)
    if key not in winners and timing.is_allowed(args[0].device):
        winners[key] = min(selected, plain, key=lambda module: _milliseconds(getattr(module, name), args))
    return getattr(winners.get(key, selected), name)(*args)


def _milliseconds(op: Callable[..., Tensor], args: tuple[Any, ...]) -> float:
    """With the host's time, which an eager caller waits for too."""
    own = [arg.detach().requires_grad_(arg.requires_grad) if isinstance(arg, Tensor) else arg for arg in args]
    try:
        # The caller's hooks, such as those of activation checkpointing, must not see what the trials save.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return timing.milliseconds(partial(_both_ways, op, own), args[0].device, with_host=True)
    except torch.OutOfMemoryError:  # Torch stores what the kernels never do.
        return torch.inf


def _both_ways(op: Callable[..., Tensor], args: list[Any]) -> None:
    out = op(*args)
    if out.requires_grad:
        leaves = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
        torch.autograd.grad(out, leaves, torch.ones_like(out))
