"""Compiles every kernel for real GPUs without having one, and prints what each build uses as JSON lines.

A program of its own, because Triton's interpreter and compiler cannot share a process:

    python tests/kernels/build_for_gpus.py 90 cifar100-50:bf16 large:fp32
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from comex_fast import preset
from comex_fast.method.experts import Experts
from comex_fast.method.objective import Discovery
from comex_fast.method.ops import Ops
from comex_kernels import backends, cosine_logits, queue_aggregate, sinkhorn

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def preset_step(name, dtype):
    """The calls of one discovery step, with the shapes, strides and types that training gives them."""
    config = preset(name, hidden_dim=8)  # No kernel sees the hidden layer.
    cb, cn = config.data.num_base_classes, config.data.num_novel_classes
    base_rows = round(256 * (config.schedule.base_share or cb / (cb + cn)))
    objective = Discovery(Experts(512, cb, cn, config.architecture), config.objective, Ops.on("triton"))
    features = torch.zeros(2, 256, 512, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16 if dtype == torch.float32 else dtype, enabled=dtype != torch.float32):
        loss = objective(features, torch.zeros(base_rows, dtype=torch.long)).loss
    loss.backward()


def library_calls(rows, queue_size, width, clusters, dtype):
    """What training does not reach: a prior, plain aggregation, and one type throughout."""

    def zeros(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    sinkhorn(zeros(rows, clusters), prior=zeros(clusters), backend="triton")
    queue_aggregate(
        zeros(rows, width), zeros(queue_size, width), zeros(queue_size, clusters), backend="triton"
    ).sum().backward()
    cosine_logits(zeros(rows, width), zeros(clusters, width), backend="triton").sum().backward()


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "has_dot": "tt.dot" in kernel.asm["ttir"],
        "tensor_cores": bool(re.search(r"\bmma\.sync|wgmma\.mma_async|tcgen05\.mma", kernel.asm["ptx"])),
    }


def main(architecture, workloads):
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.get_device_capability = lambda _: divmod(architecture, 10)
    backends.why_not_triton = lambda _: None
    built = {}

    def build(kernel, grid, *args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        built[compiled.hash] = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}", compiled

    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(build, kernel, grid)
    for workload in workloads:
        name, precision = workload.split(":")
        library = {"large": (4096, 5000, 256, 3000), "ones": (1, 1, 1, 1)}
        if name in library:
            library_calls(*library[name], DTYPES[precision])
        else:
            preset_step(name, DTYPES[precision])
        for kernel, compiled in built.values():
            print(json.dumps({"workload": workload, "kernel": kernel} | resources(compiled)), flush=True)
        built.clear()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
