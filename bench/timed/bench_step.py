"""cifar100-50 at batch 256: the heads and objective alone, then the whole step, with each optimisation in turn."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

from bench.null_gpu import has_no_values
from bench.timed.measure import DEVICE, ON_GPU, measure
from bench.timed.steps import DIM, ROWS, baseline_heads, baseline_step, our_heads, our_step
from comex_fast import preset
from comex_fast.machine.runtime import Runtime, best_precision
from comex_fast.training.cuda_graph import WARM_UP_CALLS, Graphed, Update

CONFIG = preset("cifar100-50")
HALF = best_precision(DEVICE)
PLAIN = Runtime(DEVICE, "fp32", "torch", "torch", compile=False, cuda_graph=False, workers=1)
WARM_UP = WARM_UP_CALLS + 2 if ON_GPU else 1

BASELINES = [("baseline, autocast", "fp16" if ON_GPU else HALF), ("baseline, fp32", "fp32")]
# Each rung keeps those above it.
LADDER: dict[str, dict[str, Any]] = {
    "batched heads, static shapes, fp32": {},
    "+ mixed precision": {"precision": HALF},
    "+ torch.compile": {"precision": HALF, "compile": True},
}
if ON_GPU:
    LADDER["+ Triton kernels"] = LADDER["+ torch.compile"] | {"backend": "triton"}
    LADDER["+ CUDA graph"] = LADDER["+ Triton kernels"] | {"cuda_graph": True}


@pytest.mark.parametrize(("case", "precision"), BASELINES)
def test_baseline_heads(benchmark: Any, case: str, precision: str) -> None:
    (heads, labels), runtime = baseline_heads(CONFIG, DEVICE), replace(PLAIN, precision=precision)
    views = [torch.randn(ROWS, DIM, device=DEVICE, requires_grad=True) for _ in range(2)]

    def call() -> None:
        heads.normalise_prototypes()
        with runtime.autocast():
            loss = heads(views, labels)
        torch.autograd.grad(loss, [*views, *heads.parameters()])

    measure(benchmark, "heads and objective", case, call, warm_up=2)


@pytest.mark.parametrize("case", LADDER)
def test_heads(benchmark: Any, case: str) -> None:
    runtime = replace(PLAIN, **LADDER[case])
    objective, rows = our_heads(CONFIG, runtime)
    forward = torch.compile(objective, fullgraph=True, dynamic=False) if runtime.compile else objective

    def update(batch: Sequence[Tensor]) -> None:
        features = batch[0].detach().requires_grad_()
        objective.experts.normalise_prototypes()
        with runtime.autocast():
            loss = forward(features, rows).loss
        torch.autograd.grad(loss, [features, *objective.parameters()])

    run: Update = partial(Graphed(DEVICE), update) if runtime.cuda_graph else update
    batch = [torch.randn(2, ROWS, DIM, device=DEVICE, dtype=runtime.dtype)]
    measure(benchmark, "heads and objective", case, lambda: run(batch), max(2, WARM_UP), memory=not runtime.cuda_graph)


@pytest.mark.parametrize(("case", "precision"), BASELINES)
def test_baseline_step(benchmark: Any, case: str, precision: str) -> None:
    """Its images come augmented and normalised. Ours are uint8 crops, and our step includes the colour stage."""
    measure(benchmark, "whole step", case, baseline_step(CONFIG, replace(PLAIN, precision=precision)), WARM_UP)


@pytest.mark.parametrize("case", LADDER)
def test_step(benchmark: Any, case: str) -> None:
    runtime = replace(PLAIN, **LADDER[case])
    step, batch = our_step(CONFIG, runtime)
    measure(benchmark, "whole step", case, lambda: step(batch), WARM_UP, memory=not runtime.cuda_graph)
    assert has_no_values() or step.totals.isfinite().all()
