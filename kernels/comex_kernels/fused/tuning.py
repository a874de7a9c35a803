"""Chooses among an op's candidate configurations, by timing them once for each shape on the card."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from comex_kernels import timing
from comex_kernels.fused.launch import INTERPRETED

MOST_CANDIDATES = 4
# Of a result's norm. Candidates differ only in their rounding, which for a gradient may be to bfloat16.
_AGREEMENT = 2e-2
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

    The first candidate is the best guess, for when timing is not allowed. The results are among `rest`.
    """
    if _pinned:
        candidate = candidates[min(_pinned[-1], len(candidates) - 1)]
    elif INTERPRETED or len(candidates) == 1:  # The interpreter runs one program after another.
        candidate = min(candidates, key=lambda each: each.programs)
    else:
        key = launcher, tuple(candidates), timing.signature(first, *rest)
        if key not in chosen and timing.is_allowed(first.device):
            trials = [partial(launcher, each, first, *rest) for each in candidates]
            sound = _agreeing(trials, [arg for arg in rest if isinstance(arg, Tensor)])
            chosen[key] = min(sound, key=lambda own: timing.milliseconds(trials[own], first.device, with_host=False))
        candidate = candidates[chosen.get(key, 0)]
    launcher(candidate, first, *rest)


def _agreeing(trials: Sequence[Callable[[], None]], tensors: list[Tensor]) -> list[int]:
    """The positions of the largest group of trials that leave the same values. A compiler can get one tile wrong."""
    outcomes = []
    for trial in trials:
        trial()
        outcomes.append([_fingerprint(tensor) for tensor in tensors])

    def agree(first: list[Tensor], second: list[Tensor]) -> bool:
        return all((one - other).norm() <= _AGREEMENT * one.norm() for one, other in zip(first, second, strict=True))

    groups = [[place for place, other in enumerate(outcomes) if own is other or agree(own, other)] for own in outcomes]
    if len(largest := max(groups, key=len)) < len(trials):
        warnings.warn(f"only the candidates {largest} of a comex kernel's {len(trials)} agree", stacklevel=2)
    return largest


def _fingerprint(tensor: Tensor) -> Tensor:
    """A weighted sum and the norm of each row, which take far less memory than a copy."""
    rows = torch.atleast_2d(tensor.detach()).float().nan_to_num(0, 0, 0)
    ramp = torch.linspace(1, 2, rows.shape[-1], device=rows.device)
    return torch.stack([(rows * ramp).sum(-1), rows.norm(dim=-1)])
