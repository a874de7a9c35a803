"""What the four ops' benchmarks share. Shapes are those of cifar100-50's over-clustering heads at batch 256."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import normalize

from bench.measure import DEVICE, ON_GPU, measure
from bench.null_gpu import has_no_values

HEADS, VIEWS, BASE_ROWS, NOVEL_ROWS, QUEUE, WIDTH, BASE_CLASSES, CLUSTERS = 4, 2, 128, 128, 500, 256, 50, 150
Op = Callable[..., Tensor]

scales = pytest.mark.parametrize("scale", [1, 10])


def cases(*peers: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("case", ["official-style", *peers, "torch", "torch, compiled", "Triton"])


def unit_rows(*shape: int) -> Tensor:
    return normalize(torch.randn(shape, device=DEVICE), dim=-1)


def distributions(*shape: int) -> Tensor:
    return (3 * torch.randn(shape, device=DEVICE)).softmax(-1)


def measure_op(
    benchmark: Any, name: str, scale: int, case: str, op: Op, others: dict[str, Op], inputs: Sequence[Tensor]
) -> None:
    """Forward, and backward to the inputs that take a gradient. Every case must first give the same result."""
    if case == "Triton" and not ON_GPU:
        pytest.skip("the interpreter's time says nothing about speed")
    plain = partial(op, backend="torch")
    ours: dict[str, Op] = {
        "torch": plain,
        "torch, compiled": torch.compile(plain, fullgraph=True, dynamic=False),
        "Triton": partial(op, backend="triton"),
    }
    chosen, expected = (ours | others)[case], plain(*inputs).detach()
    leaves, grad = [tensor for tensor in inputs if tensor.requires_grad], torch.randn_like(expected)

    def call() -> object:
        out = chosen(*inputs)
        return torch.autograd.grad(out, leaves, grad) if leaves else out

    measure(benchmark, f"{name}, {'paper shapes' if scale == 1 else 'ten times the rows'}", case, call, warm_up=2)
    if not has_no_values():
        torch.testing.assert_close(chosen(*inputs), expected, rtol=1e-3, atol=1e-4)
