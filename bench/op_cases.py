"""What the four ops' benchmarks share. Shapes are those of cifar100-50's over-clustering heads at batch 256."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.flop_counter import FlopCounterMode

from bench import limits
from bench.measure import DEVICE, ON_GPU, measure
from bench.null_gpu import has_no_values
from comex_fast.training.cuda_graph import WARM_UP_CALLS, Graphed

HEADS, VIEWS, BASE_ROWS, NOVEL_ROWS, QUEUE, WIDTH, BASE_CLASSES, CLUSTERS = 4, 2, 128, 128, 500, 256, 50, 150
Op = Callable[..., Tensor]
# Enough that the replay's own launch and the wait for it are a small share.
_CALLS_IN_A_GRAPH = 20
# No graph can hold these, so they, and the cases beside them, are timed as they are called.
_WAITS_FOR_THE_DEVICE = {("sinkhorn", "POT"), ("swapped_cross_entropy", "official-style")}

scales = pytest.mark.parametrize("scale", [1, 10])


def cases(*peers: str, baseline: str = "official-style") -> pytest.MarkDecorator:
    return pytest.mark.parametrize("case", [baseline, *peers, "torch", "torch, compiled", "Triton"])


def unit_rows(*shape: int) -> Tensor:
    return normalize(torch.randn(shape, device=DEVICE), dim=-1)


def distributions(*shape: int) -> Tensor:
    return (3 * torch.randn(shape, device=DEVICE)).softmax(-1)


def shape_name(scale: int) -> str:
    return "paper shapes" if scale == 1 else "ten times the rows"


def measure_op(
    benchmark: Any, group: str, case: str, op: Op, others: dict[str, Op], inputs: Sequence[Tensor], more_bytes: int = 0
) -> None:
    """Forward, and backward to the inputs that take a gradient. The first of the `others` is the baseline.

    Every case must also give the same result. `more_bytes` corrects the traffic where an input is not read just once.
    """
    if case == "Triton" and not ON_GPU:
        pytest.skip("the interpreter's time says nothing about speed")
    plain = partial(op, backend="torch")
    ours: dict[str, Op] = {
        "torch": plain,
        "torch, compiled": torch.compile(plain, fullgraph=True, dynamic=False),
        "Triton": partial(op, backend="triton"),
    }
    chosen, expected = (ours | others)[case], plain(*inputs).detach()
    grad = torch.randn_like(expected)
    baseline = next(iter(others))
    timed = {name: partial(_both_ways, (ours | others)[name], inputs, grad) for name in (case, baseline)}
    can_be_captured = not {(group.partition(",")[0], name) for name in timed} & _WAITS_FOR_THE_DEVICE
    measure_beside(benchmark, group, case, timed[case], None if case == baseline else timed[baseline], can_be_captured)
    benchmark.extra_info["least_seconds"], benchmark.extra_info["limit"] = _least_seconds(
        plain, inputs, grad, more_bytes
    )
    if not has_no_values():
        torch.testing.assert_close(chosen(*inputs), expected, rtol=1e-3, atol=1e-4)


def measure_beside(
    benchmark: Any,
    group: str,
    case: str,
    call: Callable[[], object],
    baseline: Callable[[], object] | None,
    can_be_captured: bool = True,
) -> None:
    """On a card, both are replayed from graphs."""
    if not (ON_GPU and can_be_captured):
        measure(benchmark, group, case, call, warm_up=2, baseline=baseline)
        return
    with ExitStack() as stack:

        def replayed(work: Callable[[], object]) -> Callable[[], None]:
            stack.callback((graphed := Graphed(DEVICE)).release)
            return partial(graphed, lambda _: _repeat(work), [])

        other = None if baseline is None else replayed(baseline)
        measure(benchmark, group, case, replayed(call), warm_up=WARM_UP_CALLS + 2, memory=False, baseline=other)
    benchmark.extra_info.update(calls=_CALLS_IN_A_GRAPH)


def _both_ways(op: Op, inputs: Sequence[Tensor], grad: Tensor) -> Sequence[Tensor]:
    out, leaves = op(*inputs), [tensor for tensor in inputs if tensor.requires_grad]
    return torch.autograd.grad(out, leaves, grad) if leaves else []


def _repeat(call: Callable[[], object]) -> None:
    for _ in range(_CALLS_IN_A_GRAPH):
        call()


def _least_seconds(op: Op, inputs: Sequence[Tensor], grad: Tensor, more_bytes: int) -> tuple[float, str]:
    """If each input, result and gradient were moved once, and each matrix product computed once."""
    with FlopCounterMode(display=False) as counter:
        grads = _both_ways(op, inputs, grad)
    tensors = *inputs, grad, *grads, *([grad] if grads else [])
    return limits.measured().least_seconds(
        more_bytes + sum(tensor.nbytes for tensor in tensors), counter.get_total_flops()
    )
