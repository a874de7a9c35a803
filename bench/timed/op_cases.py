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

from bench.null_gpu import has_no_values
from bench.timed import limits
from bench.timed.measure import DEVICE, ON_GPU, measure
from comex_fast.training.cuda_graph import WARM_UP_CALLS, Graphed

HEADS, VIEWS, BASE_ROWS, NOVEL_ROWS, QUEUE, WIDTH, BASE_CLASSES, CLUSTERS = 4, 2, 128, 128, 500, 256, 50, 150
SCALES = {1: "paper shapes", 10: "ten times the rows"}
# SwAV's shapes, DINOv2's, and the stored targets of cifar100-50 at both granularities.
_LARGE_PROBLEMS = (256, 3000), (4096, 3000), (64, 65_536), (1024, 65_536), (25_000, 50), (25_000, 500)
SINKHORN_SHAPES = {name: (2 * HEADS * VIEWS, scale * NOVEL_ROWS, CLUSTERS) for scale, name in SCALES.items()} | {
    f"{rows:,} x {clusters:,}": (1, rows, clusters) for rows, clusters in _LARGE_PROBLEMS
}
"""The problems, rows and clusters."""
Op = Callable[..., Tensor]
# Enough that the replay's own launch and the wait for it are a small share.
_CALLS_IN_A_GRAPH = 20
# No graph can hold this case, so it and the baseline beside it are timed as they are called.
_WAITS_FOR_THE_DEVICE = "POT"

scales = pytest.mark.parametrize("scale", SCALES)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
"""The type of an op's features or logits. Weights, queues and targets stay as they are in training."""


def cases(*peers: str, baseline: str = "official-style") -> pytest.MarkDecorator:
    return pytest.mark.parametrize("case", [baseline, *peers, "torch", "torch, compiled", "Triton"])


def unit_rows(*shape: int) -> Tensor:
    return normalize(torch.randn(shape, device=DEVICE), dim=-1)


def distributions(*shape: int) -> Tensor:
    return (3 * torch.randn(shape, device=DEVICE)).softmax(-1)


def sinkhorn_inputs(problems: int, rows: int, clusters: int, *, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [(unit_rows(problems, rows, WIDTH) @ unit_rows(clusters, WIDTH).T).to(dtype)]


def queue_inputs(scale: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """The features, the queue's features and targets, and the rows' own targets."""
    rows, slots = (HEADS, VIEWS, scale * NOVEL_ROWS), (HEADS, VIEWS, scale * QUEUE)
    feats = unit_rows(*rows, WIDTH).to(dtype).requires_grad_()
    return [feats, unit_rows(*slots, WIDTH), distributions(*slots, CLUSTERS), distributions(*rows, CLUSTERS)]


def cosine_inputs(scale: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    feats = 3 * unit_rows(HEADS, VIEWS * scale * (BASE_ROWS + NOVEL_ROWS), WIDTH)
    return [feats.to(dtype).requires_grad_(), unit_rows(HEADS, BASE_CLASSES + CLUSTERS, WIDTH).requires_grad_()]


def loss_inputs(scale: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """The class experts' base and novel logits, the labels and the targets."""
    rows = scale * (BASE_ROWS + NOVEL_ROWS)
    return [
        unit_rows(VIEWS, rows, BASE_CLASSES).to(dtype).requires_grad_(),
        unit_rows(HEADS, VIEWS, rows, CLUSTERS).to(dtype).requires_grad_(),
        torch.randint(BASE_CLASSES, (scale * BASE_ROWS,), device=DEVICE),
        distributions(HEADS, VIEWS, scale * NOVEL_ROWS, CLUSTERS).requires_grad_(),
    ]


def both_ways(op: Op, inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    """The result and the inputs' gradients. Where the first input is bfloat16, the forward pass is under autocast."""
    is_half = inputs[0].dtype == torch.bfloat16
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_half, cache_enabled=False):
        out = op(*inputs).float()
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, leaves, grad) if leaves else [])]


def measure_op(
    benchmark: Any, group: str, case: str, op: Op, others: dict[str, Op], inputs: Sequence[Tensor], more_bytes: int = 0
) -> None:
    """Forward, and backward to the inputs that take a gradient. The first of the `others` is the baseline.

    Every case must also give the same result. `more_bytes` corrects the traffic where an input is not read just once.
    """
    if case.startswith("Triton") and not ON_GPU:
        pytest.skip("the interpreter's time says nothing about speed")
    plain, is_half = partial(op, backend="torch"), inputs[0].dtype == torch.bfloat16
    ops: dict[str, Op] = {
        "torch": plain,
        "torch, compiled": torch.compile(plain, fullgraph=True, dynamic=False),
        "Triton": partial(op, backend="triton"),
        **others,
    }
    expected = plain(*inputs).detach()
    grad, baseline = torch.randn_like(expected), next(iter(others))
    own, beside = (partial(both_ways, ops[name], inputs, grad) for name in (case, baseline))
    group = f"{group}, bfloat16" if is_half else group
    measure_beside(benchmark, group, case, own, None if case == baseline else beside, case != _WAITS_FOR_THE_DEVICE)
    benchmark.extra_info["least_seconds"], benchmark.extra_info["limit"] = _least_seconds(
        plain, inputs, grad, more_bytes
    )
    if not has_no_values():
        # Under autocast the peers round their products to 8 bits, and our ops do not.
        is_rounded = is_half and not case.startswith(("torch", "Triton"))
        atol = 0.05 * float(expected.abs().max()) if is_rounded else 1e-4
        torch.testing.assert_close(own()[0], expected, rtol=1e-3, atol=atol)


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


def _repeat(call: Callable[[], object]) -> None:
    for _ in range(_CALLS_IN_A_GRAPH):
        call()


def _least_seconds(op: Op, inputs: Sequence[Tensor], grad: Tensor, more_bytes: int) -> tuple[float, str]:
    """If each input, result and gradient were moved once, and each matrix product computed once."""
    with FlopCounterMode(display=False) as counter:
        out, *grads = both_ways(op, inputs, grad)
    tensors = *inputs, out, *grads, *([grad] if grads else [])
    return limits.measured().least_seconds(
        more_bytes + sum(tensor.nbytes for tensor in tensors), counter.get_total_flops()
    )
