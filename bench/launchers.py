"""The host's time for one eager call of each head op, forward and backward, on Triton and in torch.

On the null GPU a kernel takes no time, so the host's time is all that there is.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from bench.steps import DIM, ROWS, our_heads
from comex_fast import preset
from comex_fast.machine.runtime import Runtime
from comex_fast.training.op_calls import Call, objective_calls
from comex_kernels import Backend

CONFIG = preset("cifar100-50")
_ROUNDS, _CALLS = 9, 50


def host_microseconds(runtime: Runtime) -> dict[str, dict[str, int]]:
    """For the last call of each op in a step, which is the one for over-clustering."""
    objective, labels = our_heads(CONFIG, runtime)
    features = torch.randn(2, ROWS, DIM, device=runtime.device, dtype=runtime.dtype)
    calls = objective_calls(objective, features, labels, runtime)
    return {name: _alternating(calls[name][-1]) for name in calls}


def _alternating(call: Call) -> dict[str, int]:
    leaves, grad = call.leaves, torch.ones_like(call.run("torch")[0])

    def both_ways(backend: Backend) -> None:
        outs = call.run(backend)
        if leaves:
            torch.autograd.grad(outs, leaves, grad)

    backends: tuple[Backend, ...] = "triton", "torch"
    rounds = [[_microseconds(partial(both_ways, backend)) for backend in backends] for _ in range(_ROUNDS)]
    medians = (round(statistics.median(times)) for times in zip(*rounds, strict=True))
    return dict(zip(backends, medians, strict=True))


def _microseconds(work: Callable[[], None]) -> float:
    work()
    began = time.perf_counter()
    for _ in range(_CALLS):
        work()
    return 1e6 * (time.perf_counter() - began) / _CALLS
