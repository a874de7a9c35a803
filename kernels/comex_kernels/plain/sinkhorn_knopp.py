"""Sinkhorn-Knopp in plain torch. `comex_kernels.ops` documents and checks the arguments.

The plan is a fixed matrix times a factor for each row and each column, so half an iteration is one product of that
matrix and a vector. The matrix is shifted until every row and column holds a 1, so that no sum underflows. A CPU first
tries without the shifts, which logits of a small range do not need.
"""

import math

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from comex_kernels.plain.heads import is_observed, widen

# A cell that has underflowed in float32 is below 1e-38, so up to this it stays negligible in the plan.
_LARGEST_FACTOR = 1e24


def iterations_on_one_matrix(prior: Tensor | None) -> int:
    """An iteration grows a cell at most by the number of cells, so one that has underflowed stays negligible for three.

    An uneven prior has no such bound.
    """
    return 3 if prior is None else 1


def sinkhorn(
    logits: Tensor, prior: Tensor | None, start: Tensor | None, epsilon: float, iters: int, with_scales: bool,
    group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The plan, and the columns' log scales [..., 1, K] if they are wanted."""
    logs, step, terms = widen(logits), iterations_on_one_matrix(prior), []
    prior = None if prior is None else prior.to(logs.dtype)
    with torch.autocast(logits.device.type, enabled=False):
        if start is not None:  # The first step scales the columns, so only the rows' scales that follow from it count.
            logs, epsilon, terms = (logs + epsilon * start) / epsilon, 1.0, [start]
            logs -= _as_shift((logs if prior is None else logs + prior.log()).logsumexp(-1, keepdim=True))
        if prior is None and group is None and (unshifted := _without_shifts(logs, epsilon, iters)):
            matrix, rows, columns = unshifted
        else:
            for done in range(0, iters, step):
                divisor, is_last = epsilon if done == 0 else 1.0, done + step >= iters
                logs, row_shifts, column_shifts = _shifted(logs, divisor, prior, group)
                terms += [column_shifts / -divisor] if with_scales else []
                matrix = logs.exp_() if is_last else logs.exp()
                rows, columns = _balance(matrix, row_shifts.exp(), prior, min(step, iters - done), group)
                if not is_last:
                    logs += rows.log()  # The columns' factors are found anew.
                    terms += [prior.log()] if with_scales and prior is not None else []
    scales = _as_shift(sum(terms, columns.log())) if with_scales else None
    return matrix.mul_(columns).mul_(rows), scales


def merge_over_ranks(peaks: Tensor, totals: Tensor, scale: float, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """The same pair for all ranks' rows, from each rank's `totals` of `exp((x - peaks) * scale)`."""
    top = _reduced(peaks.contiguous().clone(), "MAX", group)
    return top, _reduced(totals * ((peaks - _as_shift(top)) * scale).exp(), "SUM", group)


def _without_shifts(logs: Tensor, epsilon: float, iters: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """The matrix and the factors of its rows and columns, unless they show that a cell which matters may be lost."""
    if is_observed(logs) or not logs.is_cpu:  # A card would have to be waited for.
        return None
    matrix = (logs * (math.log2(math.e) / epsilon)).exp2_()  # On AMD's processors, `exp` takes three times as long.
    count, clusters = logs.shape[-2:]
    rows, columns = [matrix.new_ones(*logs.shape[:-2], 1, count)], []
    for _ in range(iters):
        columns.append((count / clusters) / (rows[-1] @ matrix))
        rows.append((columns[-1] @ matrix.mT).reciprocal_())
    (least_row, most_row), (least_column, most_column) = (torch.cat(own, -1).aminmax() for own in (rows, columns))
    if (
        least_row > 1 / _LARGEST_FACTOR
        and least_column > 1 / _LARGEST_FACTOR
        and most_row * most_column < _LARGEST_FACTOR
    ):
        return matrix, rows[-1].mT, columns[-1]
    return None


def _shifted(logs: Tensor, epsilon: float, prior: Tensor | None, group: ProcessGroup | None) -> tuple[Tensor, ...]:
    """A new `logs / epsilon`, shifted to a maximum of 0 in each column and then each row, and both shifts."""
    column_shifts = _as_shift(_reduced(logs.amax(-2, keepdim=True), "MAX", group))
    # Shifting before dividing keeps the digits that a small epsilon would push out of float32.
    logs = (logs - column_shifts).mul_(1 / epsilon)
    if prior is not None:
        logs += prior.log()
    row_shifts = _as_shift(logs.amax(-1, keepdim=True))
    return logs.sub_(row_shifts), row_shifts, column_shifts


def _balance(
    matrix: Tensor, rows: Tensor, prior: Tensor | None, iters: int, group: ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """The factors of the rows [..., N, 1] and of the columns [..., 1, K], starting from these of the rows."""
    for _ in range(iters):
        columns = _inverse(_reduced(rows.mT @ matrix, "SUM", group))
        if prior is not None:
            columns = columns * prior
        rows = _inverse((columns @ matrix.mT).mT)
    return rows, columns


def _inverse(sums: Tensor) -> Tensor:
    """1 for the sum of a row or column that is all masked."""
    return sums.reciprocal().nan_to_num_(nan=torch.nan, posinf=1.0)


def _as_shift(peaks: Tensor) -> Tensor:
    return peaks.nan_to_num(nan=torch.nan, neginf=0.0)


def _reduced(tensor: Tensor, operation: str, group: ProcessGroup | None) -> Tensor:
    if group is not None:
        tensor = tensor.contiguous()
        distributed.all_reduce(tensor, getattr(distributed.ReduceOp, operation), group)
    return tensor
