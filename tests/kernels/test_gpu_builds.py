"""Every kernel builds for each GPU generation, within its limits. The compiler itself does not enforce them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import needs_triton

# Kilobytes of shared memory for one block, from NVIDIA's CUDA programming guide.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
PRESETS = ["cifar10", "cifar100-20", "cifar100-50", "cifar100-70", "imagenet-a"]
HEAD_KERNELS = 10
ENCODER_KERNELS = 10

pytestmark = needs_triton


def build(architecture, workloads):
    command = [sys.executable, Path(__file__).with_name("build_for_gpus.py"), str(architecture), *workloads]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    builds = [json.loads(line) for line in run.stdout.splitlines()]
    assert [build for build in builds if build["shared"] > 1024 * SHARED_MEMORY[architecture]] == []
    if architecture >= 80:
        assert [build for build in builds if build["spilled"]] == []
        assert [build for build in builds if build["has_dot"] and not build["tensor_cores"]] == []
    return builds


def test_the_h100_build_of_every_kernel():
    builds = build(90, ["cifar100-50:bf16", "large:bf16"])
    assert len({build["kernel"] for build in builds}) == HEAD_KERNELS
    assert len({build["kernel"] for build in builds if build["has_dot"]}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_preset_on_every_architecture(architecture):
    half = "fp16" if architecture == 75 else "bf16"
    workloads = [f"{name}:{half}" for name in [*PRESETS, "large"]] + ["cifar100-70:fp32", "large:fp32", "ones:fp16"]
    assert len({build["kernel"] for build in build(architecture, workloads)}) == HEAD_KERNELS


@pytest.mark.parametrize(
    "architecture", [pytest.param(number, marks=[] if number == 90 else pytest.mark.slow) for number in SHARED_MEMORY]
)
def test_the_encoders_kernels(architecture):
    half = "fp16" if architecture == 75 else "bf16"
    builds = build(architecture, [f"encoder-imagenet-a:{half}", "encoder-cifar10:fp32"])
    assert len({build["kernel"] for build in builds}) == ENCODER_KERNELS
