"""What the head ops and class attention promise: clear errors, opcheck, compilation, 64-bit offsets and the device."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from comex_kernels import class_attention, cosine_logits, pack_queue, queue_aggregate, sinkhorn, swapped_cross_entropy
from helpers import needs_triton
from kernel_cases import DTYPES, aggregate64, assert_close, cosine64, distributions, unit_rows

x = torch.ones
OPS_AND_REFERENCES = {"queue_aggregate": (queue_aggregate, aggregate64), "cosine_logits": (cosine_logits, cosine64)}
LABELS = torch.zeros(2, dtype=torch.long)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: sinkhorn(x(3)), ValueError, "at least two axes"),
        (lambda: sinkhorn(x(0, 3)), ValueError, "logits is empty"),
        (lambda: sinkhorn(x(3, 3).long()), TypeError, "not torch.int64"),
        (lambda: sinkhorn(x(3, 3), 0), ValueError, "epsilon must be positive"),
        (lambda: sinkhorn(x(3, 3), iters=0), ValueError, "iters must be positive"),
        (lambda: sinkhorn(x(3, 3), prior=x(2)), ValueError, "each of 3 clusters"),
        (lambda: sinkhorn(x(3, 3), backend="cuda"), ValueError, "backend must be"),
        (lambda: sinkhorn(x(3, 3).double(), backend="triton"), TypeError, "float64"),
        (lambda: cosine_logits(x(3, 4), x(2, 5)), ValueError, "feats has 4, prototypes has 5"),
        (lambda: cosine_logits(x(2, 3, 4), x(3, 2, 4)), ValueError, "do not broadcast"),
        (lambda: cosine_logits(x(3, 4), x(2, 4, device="meta")), ValueError, "prototypes is on meta"),
        (lambda: class_attention(x(2, 3, 4), x(5, 6, 7), LABELS), ValueError, "queries must be"),
        (lambda: class_attention(x(2, 3, 4), x(5, 6, 4), x(2)), TypeError, "rows must be"),
        (lambda: queue_aggregate(x(3, 4), x(5, 4), x(6, 2)), ValueError, "queue lengths"),
        (lambda: queue_aggregate(x(3, 4), x(5, 4), x(5, 2), targets=x(3, 3)), ValueError, "cluster counts"),
        (lambda: queue_aggregate(x(3, 4), x(5, 4), x(5, 2), sharp=0.5), ValueError, "need targets"),
        (lambda: queue_aggregate(x(3, 4), x(5, 4), x(5, 2), targets=x(3, 2), ready=x(())), ValueError, "boolean"),
        (lambda: swapped_cross_entropy(x(2, 3, 4), x(1, 2, 3, 5), LABELS, x(1, 2, 1, 6), 4), ValueError, "layout"),
        (lambda: swapped_cross_entropy(x(1, 3, 4), x(1, 1, 3, 5), LABELS, x(1, 1, 1, 5), 4), ValueError, "two or more"),
        (lambda: swapped_cross_entropy(x(2, 3, 4), x(1, 2, 3, 5), x(2), x(1, 2, 1, 5), 4), TypeError, "labels must"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


@needs_triton
def test_triton_on_a_cpu_raises_without_the_interpreter():
    code = "import torch, comex_kernels; comex_kernels.sinkhorn(torch.ones(2, 2), backend='triton')"
    run = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True)
    assert b"set TRITON_INTERPRET=1" in run.stderr


def arguments(device, dtype=torch.float32):
    """For each op, in the order that both backends take."""
    torch.manual_seed(0)

    def rand(*shape, grad=False):
        return torch.rand(shape, device=device, dtype=dtype, requires_grad=grad)

    queue = rand(2, 5, 8, grad=True), rand(2, 7, 8), rand(2, 7, 3), None, rand(2, 5, 3), torch.tensor(True).to(device)
    tables = rand(1, 2, 3, 5, grad=True), rand(2, 3, 4, grad=True), LABELS.to(device), rand(1, 2, 1, 5, grad=True)
    return {
        "sinkhorn": (rand(2, 5, 3), rand(2, 1, 3).float(), rand(2, 1, 3).float(), 0.05, 3, True),
        "queue_aggregate": (*queue, 0.1, 0.5, 0.5),
        "cosine_logits": (rand(2, 5, 8, grad=True), rand(2, 3, 8, grad=True)),
        "class_attention": (rand(2, 5, 8, grad=True), rand(3, 4, 8), LABELS.to(device)),
        "swapped_cross_entropy": (*tables, 4, 0.1, 0.2),
    }


NAMES = list(arguments("cpu"))


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name, dtype, device):
    own = arguments(device, dtype)[name]
    if name == "queue_aggregate":
        own = own[0], pack_queue(*own[1:3]), *own[4:6], 3, *own[6:]
    results = torch.library.opcheck(getattr(torch.ops.comex, name).default, (*own, None) if name == "sinkhorn" else own)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["queue_aggregate", "cosine_logits"])
def test_gradients_stay_exact_in_a_caller_s_compiled_autocast_step(name, compiler, backend, device):
    rng, (op, reference) = np.random.default_rng(0), OPS_AND_REFERENCES[name]
    inputs = [unit_rows(rng, 2, 40, 32), unit_rows(rng, 2, 50, 32), distributions(rng, 2, 50, 7)]
    inputs = [own.float().to(device) for own in inputs[: 3 if name == "queue_aggregate" else 2]]
    leaves = [own.requires_grad_() for own in inputs[: 1 if name == "queue_aggregate" else 2]]
    torch.compiler.reset()
    with torch.autocast(device.type, torch.bfloat16):
        out = torch.compile(op, backend=compiler, fullgraph=True)(*inputs, backend=backend)
    weights = torch.randn_like(out)
    expected = torch.autograd.grad(reference(*inputs), leaves, weights.double())
    for gradient, exact in zip(torch.autograd.grad(out, leaves, weights), expected, strict=True):
        assert_close(gradient, exact)


@needs_triton
@pytest.mark.parametrize("name", NAMES)
def test_offsets_beyond_int32(name, device):
    from comex_kernels import fused, plain

    first, *rest = arguments(device, torch.float16)[name]
    # The last row starts past element 2**31, though the stride itself fits int32. Untouched pages cost nothing.
    stride = 2**31 // (first.shape[1] - 1) + 64
    strides = first[0, 0].numel(), stride, *first.stride()[2:]
    spread = torch.empty_strided(first.shape, strides, dtype=first.dtype, device=device)
    spread.copy_(first.detach())
    assert_close(getattr(fused, name)(spread, *rest)[0], getattr(plain, name)(first, *rest)[0], torch.float16)


@needs_triton
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", NAMES)
def test_runs_on_the_second_gpu_while_the_first_is_current(name):
    from comex_kernels import fused, plain

    inputs = arguments("cuda:1")[name]
    with torch.cuda.device(0):
        assert_close(getattr(fused, name)(*inputs)[0], getattr(plain, name)(*inputs)[0])


@needs_triton
def test_a_launch_makes_its_tensors_device_current(monkeypatch):
    from comex_kernels.fused.launch import launch

    class OnSecondGpu:
        is_cuda, get_device = True, lambda self: 1

    current = [0]
    monkeypatch.setattr(torch.cuda, "_exchange_device", lambda index: (current[-1], current.append(index))[0])
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", current.append)
    launch({(1,): lambda tensor, **_: current.append("launch")}, 1, OnSecondGpu())
    assert current == [0, 1, "launch", 0]
