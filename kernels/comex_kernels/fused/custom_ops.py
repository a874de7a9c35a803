"""Makes a launcher a custom op, which torch can trace, and spares plain eager calls the dispatcher's time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Launcher = Callable[..., Any]


def register(name: str, launcher: Launcher, outputs: Launcher) -> Launcher:
    """`outputs` takes the launcher's arguments, and allocates what it returns."""
    op = torch.library.custom_op(f"comex::{name}", launcher, mutates_args=())
    op.register_fake(outputs)
    return _either(op, launcher)


def register_differentiable(
    name: str, launcher: Launcher, outputs: Launcher, save: Callable[..., None], differentiate: Callable[..., Any]
) -> Launcher:
    op = torch.library.custom_op(f"comex::{name}", launcher, mutates_args=())
    op.register_fake(outputs)
    op.register_autograd(differentiate, setup_context=save)

    class Direct(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            results = launcher(*args)
            save(ctx, args, results)
            return results

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx: Any, *grads: Any) -> Any:
            return differentiate(ctx, *grads)

    return _either(op, Direct.apply)


def _either(op: Launcher, direct: Launcher) -> Launcher:
    def call(*args: Any) -> Any:
        return op(*args) if torch.compiler.is_compiling() or _is_observed(args[0]) else direct(*args)

    return call


def _is_observed(first: Tensor) -> bool:
    """Whether a dispatch mode, a tracer or a tensor subclass needs to see the op."""
    is_plain = type(first) in (Tensor, torch.nn.Parameter) and not first.is_meta
    return not is_plain or torch._C._len_torch_dispatch_stack() > 0 or torch.jit.is_tracing()
