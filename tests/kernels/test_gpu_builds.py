"""Every kernel builds for each GPU generation, within its limits. The compiler itself does not enforce them."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from helpers import needs_triton

# Kilobytes of shared memory for one block, from NVIDIA's CUDA programming guide.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
OTHER_SINKHORNS = [f"sinkhorn-{shape}:fp32:all" for shape in ("256x3000", "4096x3000", "64x65536", "1024x65536")]
HEAD_KERNELS = 13
# Loads, stores and barriers in each loop of the prototypes that were timed on an H200, built by Triton 3.8 for sm_90.
TIMED_LOOPS = {
    ("sinkhorn-16x128x150:fp32", "sinkhorn_kernels.resident_kernel"): [[[94, 94, 59]]],
    ("sinkhorn-25000x50:fp32", "sinkhorn_kernels.down_kernel"): [[[8, 0, 0]]] * 3 + [[[8, 8, 0]]],
    ("sinkhorn-25000x500:fp32", "sinkhorn_kernels.down_kernel"): [[[4, 0, 0]], [[5, 1, 2]], [[5, 1, 2]], [[5, 5, 2]]],
    ("ten-times-the-rows:fp32", "queue_kernels.attend_kernel"): [[[80, 0, 2]]],
    ("ten-times-the-rows:fp32", "queue_kernels.feats_grad_kernel"): [[[110, 0, 2]]],
    ("ten-times-the-rows:fp32", "cosine._forward_kernel"): [[[36, 20, 3]]],
    ("ten-times-the-rows:fp32", "cosine._backward_kernel"): [[[40, 20, 3], [54, 20, 3]]],
}
ENCODER_KERNELS = 10

pytestmark = needs_triton


def build(architecture, workloads):
    command = [sys.executable, Path(__file__).with_name("build_for_gpus.py"), str(architecture), *workloads]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    builds = [json.loads(line) for line in run.stdout.splitlines()]
    assert [build for build in builds if build["shared"] > 1024 * SHARED_MEMORY[architecture]] == []
    assert [build for build in builds if build["has_atomics"]] == []
    if architecture >= 80:
        assert [build for build in builds if build["spilled"]] == []
        assert [build for build in builds if build["has_dot"] and not build["tensor_cores"]] == []
    if architecture == 90:  # Class attention has 16 rows, too few for wgmma, and waits for memory anyway.
        tall = [build for build in builds if not build["kernel"].startswith("attention")]
        assert [build for build in tall if build["has_dot"] and not build["wgmma"]] == []
    return builds


def test_the_h100_build_of_every_kernel():
    builds = build(90, ["cifar100-50:bf16", "large:bf16", "sinkhorn-64x65536:fp32"])
    assert len({build["kernel"] for build in builds}) == HEAD_KERNELS
    assert len({build["kernel"] for build in builds if build["has_dot"]}) == 4


@pytest.mark.slow
def test_no_hot_loop_does_more_than_the_timed_prototypes():
    builds = build(90, dict.fromkeys(workload for workload, _ in TIMED_LOOPS))
    for key, most in TIMED_LOOPS.items():
        own = [each["loops"] for each in builds if (each["workload"], each["kernel"]) == key]
        assert np.shape(own) == np.shape(most) and np.less_equal(own, most).all(), (key, own)


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["cifar100-50:bf16:all", "imagenet-a:bf16:all", *OTHER_SINKHORNS])
def test_each_kernel_has_a_candidate_that_fills_an_h100(workload):
    most = defaultdict(int)
    for each in build(90, [workload]):
        most[each["kernel"]] = max(most[each["kernel"]], each["programs"])
    # One takes a problem to a program by design, and the other only joins sums.
    exempt = {"sinkhorn_kernels.resident_kernel", "sinkhorn_kernels.merge_kernel"}
    assert most and {kernel for kernel, programs in most.items() if programs < 128} <= exempt


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_candidate_on_every_architecture(architecture):
    half = "fp16" if architecture == 75 else "bf16"
    workloads = [
        f"cifar100-50:{half}:all",
        f"imagenet-a:{half}",
        "large:fp32:all",
        "ones:fp16",
        "going-on-128x150:fp32",
    ]
    workloads += ["sinkhorn-64x65536:fp32"]
    if architecture == 90:
        workloads += ["cifar10:bf16", "cifar100-20:bf16", "cifar100-70:bf16", "cifar100-70:fp32"]
    assert len({build["kernel"] for build in build(architecture, workloads)}) == HEAD_KERNELS


@pytest.mark.parametrize(
    "architecture", [pytest.param(number, marks=[] if number == 90 else pytest.mark.slow) for number in SHARED_MEMORY]
)
def test_the_encoders_kernels(architecture):
    half = "fp16" if architecture == 75 else "bf16"
    builds = build(architecture, [f"encoder-imagenet-a:{half}", "encoder-cifar10:fp32"])
    assert len({build["kernel"] for build in builds}) == ENCODER_KERNELS
    if architecture == 90:  # Six programs of 128 threads share 65,536 registers, which are given out in eights.
        assert (
            max(
                build["registers"]
                for build in builds
                if build["kernel"].startswith("channel_sums") and build["programs"] > 132
            )
            <= 80
        )


@pytest.mark.parametrize(
    "architecture", [pytest.param(number, marks=[] if number == 90 else pytest.mark.slow) for number in SHARED_MEMORY]
)
def test_class_attention_for_small_and_base_transformers(architecture):
    base = ["attention-12x257x768:fp16"] * (architecture >= 80)  # A T4 has too little shared memory, so torch runs it.
    builds = build(architecture, ["attention-6x65x384:fp16", *base])
    assert len({build["kernel"] for build in builds}) == 2
