"""What this device can move and multiply, as measured, and how much of that an op reaches."""

import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from bench.timed.measure import DEVICE, ON_GPU
from comex_fast.machine.runtime import wait_for


class Limits(NamedTuple):
    bytes_per_second: float
    flop_per_second: float
    """Of a large float32 product, which on a card is in TF32."""

    def least_seconds(self, moved_bytes: int, flop: int) -> tuple[float, str]:
        """The time that no implementation can beat, and which limit sets it."""
        return max((moved_bytes / self.bytes_per_second, "bandwidth"), (flop / self.flop_per_second, "FLOP"))


@cache
def measured() -> Limits:
    side = 8192 if ON_GPU else 1024
    source, square = torch.ones(2**26, device=DEVICE), torch.randn(side, side, device=DEVICE)
    target, precision = torch.empty_like(source), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if ON_GPU else precision)
    try:
        product_seconds = _best(lambda: square @ square)
    finally:
        torch.set_float32_matmul_precision(precision)
    return Limits(2 * source.nbytes / _best(lambda: target.copy_(source)), 2 * side**3 / product_seconds)


def _best(work: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(5):
            work()
        wait_for(DEVICE)
        times.append((time.perf_counter() - began) / 5)
    return min(times)
