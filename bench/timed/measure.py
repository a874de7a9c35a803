"""How a case is timed and its memory measured."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from comex_fast.machine.process import keep_freed_memory
from comex_fast.machine.runtime import Runtime, resolve, wait_for
from comex_fast.settings.groups import Execution

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
_SECONDS = 0.3 if ON_GPU else 2.0
_FEWEST_PAIRS = 9


def measure(
    benchmark: Any,
    group: str,
    case: str,
    call: Callable[[], object],
    warm_up: int = 1,
    memory: bool = True,
    calls: int = 1,
    baseline: Callable[[], object] | None = None,
) -> None:
    """Time `call` to the end of the device's work. The first case of a group in `report` is its baseline.

    With several `calls` the device is waited for only after the last, so work that overlaps in training does so here.
    A `baseline` is timed before every round, so that each ratio is of two times that met the same noise.
    """

    def finished(work: Callable[[], object] = call) -> None:
        for _ in range(calls):
            work()
        wait_for(DEVICE)

    def seconds(work: Callable[[], object] = call) -> float:
        began = time.perf_counter()
        finished(work)
        return time.perf_counter() - began

    first = seconds()  # It compiles, so it is listed apart.
    typical = min(seconds() for _ in range(warm_up))
    benchmark.group = group
    benchmark.extra_info.update(
        case=case, calls=calls, first_call=first, peak_bytes=_peak_bytes(finished) if memory else None
    )
    if baseline is None:
        benchmark.pedantic(finished, rounds=min(200, max(3, round(_SECONDS / typical))))
        return
    both, paired = typical + min(seconds(baseline) for _ in range(1 + warm_up)), list[float]()
    rounds = min(200, max(_FEWEST_PAIRS, round(_SECONDS / both)))
    benchmark.pedantic(finished, setup=lambda: paired.append(seconds(baseline)), rounds=rounds)
    ratios = [theirs / ours for theirs, ours in zip(paired, benchmark.stats.stats.data, strict=True)]
    benchmark.extra_info.update(zip(["ratio_q1", "ratio", "ratio_q3"], statistics.quantiles(ratios), strict=True))


def _peak_bytes(call: Callable[[], None]) -> int:
    """The most that torch's allocator held during a call, beyond what it held before."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    held = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak


def as_in_training(execution: Execution) -> Runtime:
    """The runtime for these settings, with the process tuned for good as the command line tunes it."""
    runtime = resolve(execution)
    if runtime.device.type == "cuda":
        torch.cuda.set_device(runtime.device)
        torch.backends.cudnn.benchmark = True
    else:
        keep_freed_memory()
    return runtime
