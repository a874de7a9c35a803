"""Sinkhorn-Knopp's three ways of covering a problem.

| Way      | For                            | Reads of the logits   |
| resident | problems that fit in registers | 1                     |
| strips   | up to 1,024 rows               | 1 an iteration, and 1 |
| tiles    | anything, and several ranks    | 2 an iteration, and 1 |
"""

from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, distributed_c10d

from comex_kernels.fused import sinkhorn_kernels as kernels
from comex_kernels.fused.custom_ops import register
from comex_kernels.fused.launch import block, buffer, cdiv, launch, matrices
from comex_kernels.fused.tuning import MULTIPROCESSORS, run_fastest
from comex_kernels.plain.sinkhorn_knopp import merge_over_ranks

_RESIDENT_CELLS = 128 * 160
_RESIDENT_SIDE = 512
_STRIP_ROWS = 1024
_MOST_CHUNKS = 512


class Candidate(NamedTuple):
    way: Literal["resident", "strips", "tiles"]
    programs: int
    block_n: int
    block_k: int
    warps: int
    row_chunk: int = 0
    """How many rows one program sums for its columns."""
    col_chunk: int = 0


class Problems(NamedTuple):
    """The leading arguments of most kernels."""

    logits: Tensor
    strides: tuple[int, ...]
    prior: Tensor | None
    prior_strides: tuple[int, ...]


@cache
def candidates(problems: int, n: int, k: int) -> tuple[Candidate, ...]:
    all_rows, found = block(n, 2**30), []
    left, right = _halves(k)
    if all_rows * (left + right) <= _RESIDENT_CELLS and max(n, k) <= _RESIDENT_SIDE:
        found.append(Candidate("resident", problems, all_rows, left, 8 if all_rows * left > 2048 else 4))
    if n <= _STRIP_ROWS:
        # As wide as still fills the card, but never narrower than one sector of memory.
        block_k = block(max(1, problems * k // (2 * MULTIPROCESSORS)), min(8192 // all_rows, 256), least=8)
        chunk = _chunk(k, block_k, problems)
        warps = 8 if all_rows * block_k > 2048 else 4
        found.append(Candidate("strips", problems * cdiv(k, chunk), all_rows, block_k, warps, col_chunk=chunk))
    return *found, _tiled(problems, n, k, 32, 128), _tiled(problems, n, k, 16, 32)


def _halves(k: int) -> tuple[int, int]:
    """The two powers of two whose sum covers `k` most closely."""
    left = max(8, block(k, 2**30) // 2)
    return left, block(max(1, k - left), left, least=8)


def _tiled(problems: int, n: int, k: int, most_rows: int, most_cols: int) -> Candidate:
    block_n, block_k = block(n, most_rows), block(k, most_cols)
    row_chunk = _chunk(n, block_n, problems * cdiv(k, block_k))
    col_chunk = _chunk(k, block_k, problems * cdiv(n, block_n))
    programs = problems * cdiv(n, block_n) * cdiv(k, col_chunk)
    return Candidate("tiles", programs, block_n, block_k, 4, row_chunk, col_chunk)


def _chunk(length: int, step: int, programs: int) -> int:
    """A multiple of `step` that cuts `length` so that each multiprocessor gets about four programs in all."""
    chunks = min(_MOST_CHUNKS, cdiv(4 * MULTIPROCESSORS, programs))
    return step * cdiv(cdiv(length, step), chunks)


def _solve(
    how: Candidate, logits: Tensor, prior: Tensor | None, out: Tensor, scale: float, iters: int,
    group: ProcessGroup | None = None,
) -> None:  # fmt: skip
    weights = (None, (0, 0, 0)) if prior is None else matrices(prior)
    problems = Problems(*matrices(logits), *weights)
    count, n, k = problems.logits.shape
    if how.way == "resident":
        launch(kernels.resident_kernel, count, *problems, out, scale, n, k, iters, _halves(k)[1], **_blocks(how))
        return
    sums = (
        _by_strips(how, problems, scale, iters)
        if how.way == "strips"
        else _by_tiles(how, problems, scale, iters, group)
    )
    block_k = block(k, 256)
    block_n = block(n, 1024 // block_k, least=1)
    programs = count * cdiv(n, block_n) * cdiv(k, block_k)
    launch(kernels.plan_kernel, programs, *problems, *sums, out, scale, n, k, block_n, block_k, num_warps=4)


def _by_strips(how: Candidate, problems: Problems, scale: float, iters: int) -> tuple[Tensor | None, ...]:
    """The first and the last sums of the columns, and the last of the rows."""
    count, n, k = problems.logits.shape
    first_sums, col_sums, row_sums = buffer(problems.logits, count, 1, 2, k), None, None
    for iteration in range(iters):
        if iteration == 1:
            col_sums = buffer(first_sums, *first_sums.shape)
        parts = buffer(first_sums, count, cdiv(k, how.col_chunk), 2, n)
        launch(
            kernels.strips_kernel, how.programs, *problems, first_sums, col_sums, row_sums, parts, scale,
            n, k, how.col_chunk, **_blocks(how),
        )  # fmt: skip
        row_sums = _merged(parts, 1.0)
    return first_sums, col_sums, row_sums


def _by_tiles(
    how: Candidate, problems: Problems, scale: float, iters: int, group: ProcessGroup | None
) -> tuple[Tensor | None, ...]:
    """As `_by_strips`."""
    logits, strides, *_ = problems
    count, n, k = logits.shape
    first_sums = col_sums = row_sums = None
    for iteration in range(iters):
        parts = buffer(logits, count, cdiv(n, how.row_chunk), 2, k)
        launch(
            kernels.columns_kernel, count * parts.shape[1] * cdiv(k, how.block_k), logits, strides,
            first_sums, row_sums, parts, scale, n, k, how.row_chunk, **_blocks(how),
        )  # fmt: skip
        peak_scale = scale if iteration == 0 else 1.0
        sums = _merged(parts, peak_scale)
        if group is not None:
            sums = torch.stack(merge_over_ranks(sums[:, :, 0], sums[:, :, 1], peak_scale, group), 2)
        first_sums, col_sums = (sums, None) if iteration == 0 else (first_sums, sums)

        parts = buffer(logits, count, cdiv(k, how.col_chunk), 2, n)
        launch(
            kernels.rows_kernel, how.programs, *problems, first_sums, col_sums, parts, scale,
            n, k, how.col_chunk, **_blocks(how),
        )  # fmt: skip
        row_sums = _merged(parts, 1.0)
    return first_sums, col_sums, row_sums


def _merged(parts: Tensor, scale: float) -> Tensor:
    count, chunks, _, length = parts.shape
    if chunks == 1:
        return parts
    sums, all_chunks = buffer(parts, count, 1, 2, length), block(chunks, _MOST_CHUNKS, least=2)
    places = block(length, max(8, 1024 // all_chunks), least=8)
    launch(kernels.merge_kernel, count * cdiv(length, places), parts, sums, scale, chunks, length, all_chunks, places)
    return sums


def _blocks(how: Candidate) -> dict[str, Any]:
    return {"BLOCK_N": how.block_n, "BLOCK_K": how.block_k, "num_warps": how.warps}


def _output(logits: Tensor, *_: Any) -> Tensor:
    return buffer(logits, *logits.shape)


def _forward(logits: Tensor, prior: Tensor | None, epsilon: float, iters: int, group_name: str | None = None) -> Tensor:
    out, (n, k) = _output(logits), logits.shape[-2:]
    choices = candidates(logits.numel() // (n * k), n, k)
    if group_name is None:
        run_fastest(_solve, choices, logits, prior, out, 1 / epsilon, iters)
    else:  # A rank that timed its candidates would call collectives that the others do not expect.
        how = next(choice for choice in choices if choice.way == "tiles")
        _solve(how, logits, prior, out, 1 / epsilon, iters, distributed_c10d._resolve_process_group(group_name))  # type: ignore[arg-type]
    return out


_op = register("sinkhorn", _forward, _output)


def sinkhorn(
    logits: Tensor, prior: Tensor | None, epsilon: float, iters: int, group: ProcessGroup | None = None
) -> Tensor:
    return _op(logits, prior, epsilon, iters, None if group is None else group.group_name)
