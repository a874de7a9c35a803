"""cifar100-50 at batch 256: the heads and objective alone, then the whole step, with each optimisation in turn."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

from bench.baseline import BaselineHeads
from bench.measure import DEVICE, ON_GPU, measure
from comex_fast import preset
from comex_fast.data.colour import draw_colours
from comex_fast.data.loader import upload
from comex_fast.method.encoders import resnet18
from comex_fast.method.experts import Experts
from comex_fast.method.objective import Discovery
from comex_fast.method.ops import Ops
from comex_fast.training.cuda_graph import WARM_UP_CALLS, Graphed, Update
from comex_fast.training.feeds import Embedder
from comex_fast.training.runtime import Runtime, best_precision
from comex_fast.training.step import Step
from comex_fast.training.world import World

CONFIG = preset("cifar100-50")
ROWS, BASE_ROWS, DIM, CLASSES = 256, 128, 512, 50
HALF = best_precision(DEVICE)
PLAIN = Runtime(DEVICE, "fp32", "torch", "torch", compile=False, cuda_graph=False, workers=1)
WARM_UP = WARM_UP_CALLS + 2 if ON_GPU else 1

BASELINES = [
    pytest.param("baseline, fp32", "fp32", marks=pytest.mark.stock_allocator),
    pytest.param("baseline, autocast", HALF, marks=pytest.mark.stock_allocator),
    *[pytest.param("baseline, autocast, malloc tuned", HALF)] * (not ON_GPU),
]
# Each rung keeps those above it.
LADDER: dict[str, dict[str, Any]] = {
    "batched heads, static shapes, fp32": {},
    "+ mixed precision": {"precision": HALF},
    "+ torch.compile": {"precision": HALF, "compile": True},
}
if ON_GPU:
    LADDER["+ Triton kernels"] = LADDER["+ torch.compile"] | {"backend": "triton"}
    LADDER["+ CUDA graph"] = LADDER["+ Triton kernels"] | {"cuda_graph": True}


def baseline_heads() -> tuple[BaselineHeads, Tensor]:
    heads = BaselineHeads(DIM, CONFIG).to(DEVICE)
    for queue in (heads.queue, heads.queue_over):
        queue.feats.normal_(std=queue.feats.shape[-1] ** -0.5)  # Full, as it is from a run's fourth step on.
        queue.targets.uniform_(0, 2 / queue.targets.shape[-1])
    labels = torch.cat([torch.randint(CLASSES, (BASE_ROWS,)), torch.full((ROWS - BASE_ROWS,), CLASSES)])
    return heads, labels[torch.randperm(ROWS)].to(DEVICE)


def our_heads(runtime: Runtime) -> tuple[Discovery, Tensor]:
    objective = Discovery(
        Experts(DIM, CLASSES, CLASSES, CONFIG.architecture), CONFIG.objective, Ops.on(runtime.backend)
    )
    assert objective.queue is not None
    objective.queue.fill_randomly()
    return objective.to(DEVICE), torch.randint(CLASSES, (BASE_ROWS,), device=DEVICE)


@pytest.mark.parametrize(("case", "precision"), BASELINES)
def test_baseline_heads(benchmark: Any, case: str, precision: str) -> None:
    (heads, labels), runtime = baseline_heads(), replace(PLAIN, precision=precision)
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
    objective, labels = our_heads(runtime)
    forward = torch.compile(objective, fullgraph=True, dynamic=False) if runtime.compile else objective

    def update(batch: Sequence[Tensor]) -> None:
        features = batch[0].detach().requires_grad_()
        objective.experts.normalise_prototypes()
        with runtime.autocast():
            loss = forward(features, labels).loss
        torch.autograd.grad(loss, [features, *objective.parameters()])

    run: Update = partial(Graphed(DEVICE), update) if runtime.cuda_graph else update
    batch = [torch.randn(2, ROWS, DIM, device=DEVICE, dtype=runtime.dtype)]
    measure(benchmark, "heads and objective", case, lambda: run(batch), max(2, WARM_UP), memory=not runtime.cuda_graph)


@pytest.mark.parametrize(("case", "precision"), BASELINES)
def test_baseline_step(benchmark: Any, case: str, precision: str) -> None:
    """Its images come augmented and normalised. Ours are uint8 crops, and our step includes the colour stage."""
    (heads, labels), runtime = baseline_heads(), replace(PLAIN, precision=precision)
    encoder, views = resnet18(CONFIG.preprocessing).to(DEVICE), torch.randn(2, ROWS, 3, 32, 32, device=DEVICE)
    optimiser = torch.optim.SGD([*encoder.parameters(), *heads.parameters()], 0.01, 0.9, weight_decay=1.5e-4)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=precision == "fp16")

    def call() -> None:
        heads.normalise_prototypes()
        with runtime.autocast():
            loss = heads([encoder(view) for view in views], labels)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()

    measure(benchmark, "whole step", case, call, WARM_UP)


@pytest.mark.parametrize("case", LADDER)
def test_step(benchmark: Any, case: str) -> None:
    runtime = replace(PLAIN, **LADDER[case])
    (objective, labels), encoder = our_heads(runtime), resnet18(CONFIG.preprocessing).channels_last()
    step = Step(Embedder(encoder, [CONFIG.augmentation]), objective, runtime, World(), 0.9, 1.5e-4)
    step.learning_rate.fill_(0.01)
    crops = torch.randint(256, (2, ROWS, 32, 32, 3), dtype=torch.uint8, device=DEVICE).movedim(-1, 2)
    batch = [labels, crops, upload(draw_colours(np.random.default_rng(0), 2, ROWS, CONFIG.augmentation), DEVICE)]
    measure(benchmark, "whole step", case, lambda: step(batch), WARM_UP, memory=not runtime.cuda_graph)
    assert step.totals.isfinite().all()
