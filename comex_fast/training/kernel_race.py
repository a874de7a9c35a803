"""Times each fused op against torch on the run's own card, so that `auto` keeps the faster."""

import logging
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from comex_fast.machine.runtime import Runtime, wait_for
from comex_fast.training.cuda_graph import WARM_UP_CALLS, Graphed
from comex_fast.training.op_calls import Call, Calls
from comex_fast.training.step import backward_as_eagerly
from comex_kernels import Backend

logger = logging.getLogger(__name__)
_ROUNDS = 3
_REPEATS = 5


def race(calls: Calls, runtime: Runtime) -> dict[str, dict[str, float]]:
    """Each op's milliseconds on each backend, for one forward and backward pass at each of its shapes.

    Both are compiled and replayed from a graph if the step will be.
    """
    backends: tuple[Backend, ...] = "triton", "torch"
    return {name: {backend: _milliseconds(calls[name], backend, runtime) for backend in backends} for name in calls}


def slower_ops(times: dict[str, dict[str, float]]) -> dict[str, Backend]:
    slower = [name for name, taken in times.items() if taken["triton"] > taken["torch"]]
    for name in slower:
        logger.info("%s takes %.3g ms fused and %.3g ms in torch, so torch runs it", name, *times[name].values())
    return dict.fromkeys(slower, "torch")


def _milliseconds(calls: list[Call], backend: Backend, runtime: Runtime) -> float:
    update = both_ways(calls, backend, runtime)
    graphed = Graphed(runtime.device) if runtime.cuda_graph else None

    def timed(repeats: int) -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            if graphed is None:
                update([])
            else:
                graphed(update, [])
        wait_for(runtime.device)
        return 1000 * (time.perf_counter() - began) / repeats

    timed(WARM_UP_CALLS + 1)
    return min(timed(_REPEATS) for _ in range(_ROUNDS))


def both_ways(calls: list[Call], backend: Backend, runtime: Runtime) -> Callable[[Sequence[Tensor]], None]:
    """A function that runs these calls forwards and backwards, in the form that `Graphed` takes."""

    def forward() -> list[Tensor]:
        return [out for call in calls for out in call.run(backend)]

    torch._dynamo.reset_code(forward.__code__)  # Each op is a new graph, and Dynamo allows a function only a few.
    run = torch.compile(forward, fullgraph=True, dynamic=False) if runtime.compile else forward
    leaves = [leaf for call in calls for leaf in call.leaves]
    grads: list[Tensor] = []

    def update(_: Sequence[Tensor]) -> None:
        with runtime.autocast(), backward_as_eagerly():
            outs = run()
        if leaves:
            if not grads:
                grads.extend(torch.ones_like(out) for out in outs)
            torch.autograd.grad(outs, leaves, grads)

    return update
