"""Compiles every kernel for real GPUs without having one, and prints what each build uses as JSON lines.

A program of its own, because Triton's interpreter and compiler cannot share a process:

    python tests/kernels/build_for_gpus.py 90 cifar100-50:bf16:all sinkhorn-64x65536:fp32 encoder-imagenet-a:bf16

With `:all`, every candidate of each op is built. Otherwise it is the table's choice.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import comex_kernels
from comex_fast import preset
from comex_fast.data.batching.colour import Colour
from comex_fast.methods.batch import Rows
from comex_fast.methods.comex import ComEx
from comex_fast.methods.experts import Experts
from comex_fast.methods.method import Setup
from comex_fast.methods.ops import Ops
from comex_fast.training.op_calls import random_views
from comex_kernels import backends, cosine_logits, queue_aggregate, sinkhorn, swapped_cross_entropy
from comex_kernels.fused import tile_table

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def autocast(dtype):
    return torch.autocast("cpu", torch.bfloat16 if dtype == torch.float32 else dtype, enabled=dtype != torch.float32)


def preset_step(name, dtype):
    """The calls of one discovery step, with the shapes, strides and types that training gives them."""
    config = preset(name, hidden_dim=8)  # No kernel sees the hidden layer.
    cb, cn = config.data.num_base_classes, config.data.num_novel_classes
    base_rows = round(256 * (config.schedule.base_share or cb / (cb + cn)))
    objective = ComEx(Setup(config, Experts(512, cb, cn, config.architecture), Ops.on("triton")))
    features = torch.zeros(2, 256, 512, dtype=dtype, requires_grad=True)
    with autocast(dtype):
        loss = objective(features, Rows.unplaced(torch.zeros(base_rows, dtype=torch.long), 256 - base_rows)).loss
    loss.backward()


def encoder_step(name, dtype):
    """The crops, the colours and a ResNet-18's layers for 512 views. No kernel runs, so the memory stays untouched."""
    config = preset(name)
    size, is_small = config.preprocessing.image_size, config.preprocessing.is_small
    picture, boxes = torch.empty(3, size, size, dtype=torch.uint8), np.tile([0, 0, size, size], (2, 256, 1))
    for interpolation in ("bilinear", "bicubic"):
        crops = comex_kernels.resized_crops([picture] * 256, boxes, size, interpolation, backend="triton")
    _, colours = random_views(config.augmentation, 1, 256, torch.device("cpu"))
    colour = Colour(config.augmentation, config.preprocessing)
    colour.op = partial(comex_kernels.colour_views, backend="triton")
    with autocast(dtype):
        colour(crops.flatten(0, 1), colours.flatten(0, 1))

    def activation(channels, side):
        return torch.empty(512, side, side, channels, dtype=dtype).permute(0, 3, 1, 2).requires_grad_()

    def both_ways(op, *activations):
        outs = op(*activations, torch.nn.BatchNorm2d(activations[0].shape[1]), backend="triton")
        outs = outs if isinstance(outs, tuple) else (outs,)
        torch.autograd.grad(outs, activations, [torch.empty_like(out) for out in outs])

    if not is_small:
        both_ways(comex_kernels.norm_relu_pool, activation(64, size // 2))
    for stage in range(4):
        shape = 64 << stage, (size if is_small else size // 4) >> stage
        both_ways(comex_kernels.norm_relu, activation(*shape))
        both_ways(comex_kernels.norm_add_relu, activation(*shape), activation(*shape))


def library_calls(rows, queue_size, width, clusters, dtype):
    """What training does not reach: a prior, a start, SwAV's loss, plain aggregation, and one type throughout."""

    def zeros(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    sinkhorn(zeros(rows, clusters), prior=zeros(clusters), start=zeros(clusters), return_scales=True, backend="triton")
    logits = zeros(1, 2, rows, clusters)
    for targets in zeros(1, 2, rows, clusters), zeros(rows, clusters):
        swapped_cross_entropy(None, logits, None, targets, label_smoothing=0.1, backend="triton").sum().backward()
    queue_aggregate(
        zeros(rows, width), zeros(queue_size, width), zeros(queue_size, clusters), backend="triton"
    ).sum().backward()
    cosine_logits(zeros(rows, width), zeros(clusters, width), backend="triton").sum().backward()


def run(name, dtype):
    library = {"large": (4096, 5000, 256, 3000), "ones": (1, 1, 1, 1)}
    if name in library:
        library_calls(*library[name], dtype)
    elif name.startswith("sinkhorn-"):
        shape = [int(size) for size in name.removeprefix("sinkhorn-").split("x")]
        sinkhorn(torch.empty(shape, dtype=dtype), backend="triton")
    elif name.startswith("going-on-"):
        logits = torch.empty([int(size) for size in name.removeprefix("going-on-").split("x")], dtype=dtype)
        for prior in None, logits[0]:
            sinkhorn(logits, iters=30, prior=prior, start=logits[0], return_scales=True, backend="triton")
    elif name == "ten-times-the-rows":
        feats, own = torch.zeros(8, 1280, 256, dtype=dtype, requires_grad=True), torch.zeros(8, 1280, 150)
        queue = torch.zeros(8, 5000, 256), torch.zeros(8, 5000, 150)
        queue_aggregate(feats, *queue, targets=own, sharp=0.5, backend="triton").backward(own)
        feats, prototypes = (torch.zeros(4, rows, 256, dtype=dtype, requires_grad=True) for rows in (5120, 200))
        cosine_logits(feats, prototypes, backend="triton").backward(torch.zeros(4, 5120, 200))
    elif name.startswith("attention-"):
        heads, count, width = map(int, name.removeprefix("attention-").split("x"))
        queries, tokens = torch.zeros(256, heads, width, requires_grad=True), torch.empty(9, count, width, dtype=dtype)
        comex_kernels.class_attention(queries, tokens, torch.zeros(256, dtype=torch.long), "triton").sum().backward()
    elif name.startswith("encoder-"):
        encoder_step(name.removeprefix("encoder-"), dtype)
    else:
        preset_step(name, dtype)


def loop_counts(ptx):
    """The loads, stores and barriers in each loop, or in the whole of a kernel that has none."""
    jumps = ((ptx.index(f"\n{jump[1]}:"), jump.start()) for jump in re.finditer(r"bra(?:\.uni)?\s+(\$L__BB\w+);", ptx))
    loops = [ptx[start:end] for start, end in jumps if start < end] or [ptx]
    kinds = r"ld\.global|cp\.async\.c|ld\.shared|ldmatrix", r"st\.global|st\.shared|stmatrix", r"bar(?:rier)?\.sync"
    return [[len(re.findall(kind, loop)) for kind in kinds] for loop in loops]


@cache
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
        "loops": loop_counts(kernel.asm["ptx"]),
        "has_atomics": bool(re.search(r"\b(atom|red)\.", kernel.asm["ptx"])),
        "has_dot": "tt.dot" in kernel.asm["ttir"],
        "wgmma": "wgmma.mma_async" in kernel.asm["ptx"],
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
        built[compiled.hash, grid] = (
            f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}",
            grid[0],
            compiled,
        )

    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(build, kernel, grid)
    for workload in workloads:
        name, precision, *every = workload.split(":")
        for candidate in range(tile_table.MOST_CANDIDATES if every else 1):
            with tile_table.pinned(candidate) if every else nullcontext():
                run(name, DTYPES[precision])
            for kernel, programs, compiled in built.values():
                about = {"workload": workload, "candidate": candidate, "kernel": kernel, "programs": programs}
                print(json.dumps(about | resources(compiled)), flush=True)
            built.clear()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
