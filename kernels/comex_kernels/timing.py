"""Times work on a card, for the choices that are made once for each shape."""

from collections.abc import Callable

import torch
from torch import Tensor

_ROUNDS = 3
_REPEATS = 5
# About five milliseconds, in which the host can queue a whole round.
_HEAD_START_CYCLES = 10_000_000


def is_allowed(device: torch.device) -> bool:
    """Timing waits for the device, which would spoil a capture, and its outcome can differ between processes."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def signature(*args: object) -> tuple[object, ...]:
    """What the time of a call depends on."""
    return tuple(
        (arg.shape, arg.stride(), arg.dtype, arg.device) if isinstance(arg, Tensor) else type(arg) for arg in args
    )


def milliseconds(work: Callable[[], object], device: torch.device, *, with_host: bool) -> float:
    """The best of a few rounds. Without the host's time, it is what a replayed graph would take."""
    with torch.cuda.device(device):
        work()  # It compiles.
        times = []
        for _ in range(_ROUNDS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            if not with_host:
                torch.cuda._sleep(_HEAD_START_CYCLES)
            start.record()
            for _ in range(_REPEATS):
                work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / _REPEATS)
    return min(times)
