"""Makes a launcher a custom op, which torch can trace, and spares plain eager calls the dispatcher's time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from comex_kernels.plain.heads import is_observed

Launcher = Callable[..., Any]


def register(name: str, launcher: Launcher, outputs: Launcher) -> Launcher:
    """`outputs` takes the launcher's arguments, and allocates what it returns."""
    op = torch.library.custom_op(f"comex::{name}", launcher, mutates_args=())
    op.register_fake(outputs)
    return _either(op, launcher)


def register_differentiable(
    name: str, launcher: Launcher, outputs: Launcher, gradients: Launcher, first_kept: int = 0
) -> Launcher:
    """Only the first result is differentiable.

    `gradients` takes its gradient, the arguments, and the results from `first_kept` on. It gives the first arguments'.
    """

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        values, ctx.count = (*inputs, *output[first_kept:]), len(inputs)
        ctx.save_for_backward(*(value for value in values if isinstance(value, Tensor)))
        ctx.values = [Tensor if isinstance(value, Tensor) else value for value in values]
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        found = gradients(grad, *(next(saved) if value is Tensor else value for value in ctx.values))
        return *found, *[None] * (ctx.count - len(found))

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
        return op(*args) if is_observed(args[0]) else direct(*args)

    return call
