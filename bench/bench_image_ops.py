"""Each of the six image and layer ops alone, at its largest shape in imagenet-a's step, beside its eager torch twin."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pytest
import torch

from bench.feeds import CONFIG
from bench.measure import DEVICE, ON_GPU, as_in_training
from bench.op_cases import measure_beside
from comex_fast.data.batching.crops import pixel_boxes, random_crops
from comex_fast.encoders.from_scratch import resnet18
from comex_fast.ops import EncoderOps
from comex_fast.training.kernel_race import both_ways
from comex_fast.training.op_calls import Call, Calls, encoder_calls
from comex_kernels import Backend

ROWS = 256 if ON_GPU else 8
CASES: dict[str, tuple[Backend, bool]] = {
    "torch": ("torch", False),
    "torch, compiled": ("torch", True),
    "Triton": ("triton", False),
}


@cache
def calls() -> Calls:
    encoder = resnet18(CONFIG.preprocessing).channels_last().to(DEVICE)
    sizes, size = np.tile([500, 375], (ROWS, 1)), CONFIG.preprocessing.image_size
    crops = random_crops(np.random.default_rng(0), sizes, 2, size, CONFIG.augmentation, (0.5, 1.0))
    pictures = torch.randint(256, (ROWS, 375, 500, 3), dtype=torch.uint8, device=DEVICE).permute(0, 3, 1, 2)
    cropping = Call("resized_crops", (list(pictures), pixel_boxes(crops.boxes, sizes), size), {})
    return encoder_calls(encoder, CONFIG.augmentation, ROWS, as_in_training(CONFIG.execution)) | {
        cropping.name: [cropping]
    }


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["resized_crops", *EncoderOps.__annotations__])
def test_op(benchmark: Any, name: str, case: str) -> None:
    if case == "Triton" and not ON_GPU:
        pytest.skip("the interpreter's time says nothing about speed")
    is_cropping = name == "resized_crops"
    if is_cropping and CASES[case][1]:
        pytest.skip("its boxes are on the host, and change in every batch")

    def timed(backend: Backend, is_compiled: bool) -> Callable[[], None]:
        update = both_ways(calls()[name][:1], backend, replace(as_in_training(CONFIG.execution), compile=is_compiled))
        return lambda: update([])

    baseline = None if case == "torch" else timed(*CASES["torch"])
    measure_beside(benchmark, f"{name}, {2 * ROWS} views", case, timed(*CASES[case]), baseline, not is_cropping)
