"""Each of the six image and layer ops alone, at its largest shape in imagenet-a's step, beside its eager torch twin."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

from bench.timed.feeds import CONFIG
from bench.timed.measure import DEVICE, ON_GPU, as_in_training
from bench.timed.op_cases import measure_beside
from comex_fast.data.batching.crops import pixel_boxes, random_crops
from comex_fast.encoders.from_scratch import resnet18
from comex_fast.encoders.ops import EncoderOps
from comex_fast.machine.runtime import Runtime
from comex_fast.training.op_calls import Call, Calls, encoder_calls
from comex_fast.training.step import backward_as_eagerly
from comex_kernels import Backend

ROWS = 256 if ON_GPU else 8
CASES: dict[str, tuple[Backend, bool]] = {
    "torch": ("torch", False),
    "torch, compiled": ("torch", True),
    "Triton": ("triton", False),
}


def _runtime(precision: str) -> Runtime:
    return replace(as_in_training(CONFIG.execution), precision=precision)


@cache
def calls(precision: str) -> Calls:
    encoder = resnet18(CONFIG.preprocessing).channels_last().to(DEVICE)
    sizes, size = np.tile([500, 375], (ROWS, 1)), CONFIG.preprocessing.image_size
    crops = random_crops(np.random.default_rng(0), sizes, 2, size, CONFIG.augmentation, (0.5, 1.0))
    pictures = torch.randint(256, (ROWS, 375, 500, 3), dtype=torch.uint8, device=DEVICE).permute(0, 3, 1, 2)
    cropping = Call("resized_crops", (list(pictures), pixel_boxes(crops.boxes, sizes), size), {})
    return encoder_calls(encoder, CONFIG.augmentation, ROWS, _runtime(precision)) | {cropping.name: [cropping]}


def _both_ways(calls: list[Call], backend: Backend, runtime: Runtime) -> Callable[[], None]:
    """A function that runs these calls forwards and backwards."""

    def forward() -> list[Tensor]:
        return [out for call in calls for out in call.run(backend)]

    torch._dynamo.reset_code(forward.__code__)  # Each op is a new graph, and Dynamo allows a function only a few.
    run = torch.compile(forward, fullgraph=True, dynamic=False) if runtime.compile else forward
    leaves = [leaf for call in calls for leaf in call.leaves]
    grads: list[Tensor] = []

    def update() -> None:
        with runtime.autocast(), backward_as_eagerly():
            outs = run()
        if leaves:
            if not grads:
                grads.extend(torch.ones_like(out) for out in outs)
            torch.autograd.grad(outs, leaves, grads)

    return update


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["resized_crops", *EncoderOps.__annotations__])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_op(benchmark: Any, name: str, precision: str, case: str) -> None:
    if case == "Triton" and not ON_GPU:
        pytest.skip("the interpreter's time says nothing about speed")
    is_cropping = name == "resized_crops"
    if is_cropping and precision == "fp32":
        pytest.skip("its pixels are always bytes")
    if is_cropping and CASES[case][1]:
        pytest.skip("its boxes are on the host, and change in every batch")

    def timed(backend: Backend, is_compiled: bool) -> Callable[[], None]:
        return _both_ways(calls(precision)[name][:1], backend, replace(_runtime(precision), compile=is_compiled))

    baseline = None if case == "torch" else timed(*CASES["torch"])
    measure_beside(
        benchmark, f"{name}, {2 * ROWS} views, {precision}", case, timed(*CASES[case]), baseline, not is_cropping
    )
