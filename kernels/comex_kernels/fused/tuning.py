"""Chooses among an op's candidate configurations, by timing them once for each shape on the card."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol, TypeVar

from torch import Tensor

from comex_kernels import timing
from comex_kernels.fused.launch import INTERPRETED

MULTIPROCESSORS = 132
"""An H100's. Candidates aim at this many programs or a multiple, and the timing adapts the choice to other cards."""


class Candidate(Protocol):
    @property
    def programs(self) -> int:
        """The size of its main kernel's grid."""


C = TypeVar("C", bound=Candidate)

chosen: dict[Hashable, int] = {}
"""The position of the fastest candidate, for each launcher and signature that has been timed."""
_pinned: list[int] = []


@contextmanager
def pinned(position: int) -> Iterator[None]:
    """Within this block nothing is timed. Each op takes its candidate at this position, or its last."""
    _pinned.append(position)
    try:
        yield
    finally:
        _pinned.pop()


def run_fastest(launcher: Callable[..., None], candidates: Sequence[C], first: Tensor, *rest: object) -> None:
    """Call `launcher(candidate, first, *rest)`, which must give the same result when it is repeated.

    The first candidate is the best guess, for when timing is not allowed.
    """
    if _pinned:
        candidate = candidates[min(_pinned[-1], len(candidates) - 1)]
    elif INTERPRETED or len(candidates) == 1:  # The interpreter runs one program after another.
        candidate = min(candidates, key=lambda each: each.programs)
    else:
        key = launcher, timing.signature(first, *rest)
        if key not in chosen and timing.is_allowed(first.device):
            trials = [partial(launcher, each, first, *rest) for each in candidates]
            times = [timing.milliseconds(trial, first.device, with_host=False) for trial in trials]
            chosen[key] = times.index(min(times))
        candidate = candidates[chosen.get(key, 0)]
    launcher(candidate, first, *rest)
