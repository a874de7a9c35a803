"""Sinkhorn-Knopp in the log domain, so no epsilon overflows.

The plan is never stored between iterations. It is `exp(scores + row_term + col_term)`, where `scores` are the
logits less their column's maximum, over epsilon; that shift keeps `col_term` small and so exact in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from comex_kernels.fused import tiles
from comex_kernels.fused.launch import block, buffer, launch, matrices

# One program solves a whole problem up to these sizes. Past them, a problem is spread over the device.
WHOLE_CLUSTERS = 512
WHOLE_CELLS = 256 * 256


@triton.jit
def _log_prior(prior: tl.tensor, strides: tl.tuple, problem: int, cols: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The logarithm of the columns' weights, and -inf past the last column."""
    if prior is None:
        logs = tl.where(cols < K, 0.0, -float("inf"))
    else:
        weights = tl.load(prior + problem * strides[0] + cols * strides[2], mask=cols < K, other=0.0).to(tl.float32)
        logs = tl.where(weights > 0, tl.log(tl.where(weights > 0, weights, 1.0)), -float("inf"))
    return logs


@triton.jit
def _col_max(
    logits: tl.tensor, strides: tl.tuple, problem: int, cols: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    col_max = tl.full([BLOCK_K], -float("inf"), tl.float32)
    for start in range(0, N, BLOCK_N):
        rows = tiles.span(start, BLOCK_N)
        tile = tiles.load(logits, strides, problem, rows, cols, N, K).to(tl.float32)
        col_max = tl.maximum(col_max, tl.max(tl.where(rows[:, None] < N, tile, -float("inf")), 0))
    return col_max


@triton.jit
def _scores(
    logits: tl.tensor, strides: tl.tuple, problem: int, rows: tl.tensor, cols: tl.tensor, col_max: tl.tensor,
    scale: float, N: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    tile = tiles.load(logits, strides, problem, rows, cols, N, K).to(tl.float32)
    return (tile - col_max[None, :]) * scale


@triton.jit
def _whole_kernel(
    logits: tl.tensor, strides: tl.tuple, prior: tl.tensor, prior_strides: tl.tuple, out: tl.tensor, scale: float,
    N: tl.constexpr, K: tl.constexpr, ITERS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each problem. It holds whole rows, so one sweep scales the rows and sums the columns."""
    problem = tl.program_id(0).to(tl.int64)
    cols = tiles.span(0, BLOCK_K)
    log_prior = _log_prior(prior, prior_strides, problem, cols, K)
    col_max = _col_max(logits, strides, problem, cols, N, K, BLOCK_N, BLOCK_K)

    col_term = log_prior
    for iteration in range(ITERS):
        peak = tl.full([BLOCK_K], -float("inf"), tl.float32)
        total = tl.zeros([BLOCK_K], tl.float32)
        for start in range(0, N, BLOCK_N):
            rows = tiles.span(start, BLOCK_N)
            scores = _scores(logits, strides, problem, rows, cols, col_max, scale, N, K)
            if iteration > 0:
                scores -= tl.max(scores + col_term[None, :], 1)[:, None]
                scores -= tl.log(tl.sum(tl.exp(scores + col_term[None, :]), 1))[:, None]
            peak, total = tiles.extend_log_sum(peak, total, tl.where(rows[:, None] < N, scores, -float("inf")), 0)
        col_term = log_prior - peak - tl.log(total)

    for start in range(0, N, BLOCK_N):
        rows = tiles.span(start, BLOCK_N)
        scores = _scores(logits, strides, problem, rows, cols, col_max, scale, N, K) + col_term[None, :]
        plan = tl.exp(scores - tl.max(scores, 1)[:, None])
        tiles.store(out, problem, rows, cols, N, K, plan / tl.sum(plan, 1)[:, None])


@triton.jit
def _columns_kernel(
    logits: tl.tensor, strides: tl.tuple, prior: tl.tensor, prior_strides: tl.tuple,
    col_maxes: tl.tensor, col_terms: tl.tensor, row_peaks: tl.tensor, row_logs: tl.tensor, scale: float,
    N: tl.constexpr, K: tl.constexpr, FIRST: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Scale one block of columns of a large problem."""
    problem, col_block = tiles.split(tl.program_id(0), tl.cdiv(K, BLOCK_K))
    cols = tiles.span(col_block * BLOCK_K, BLOCK_K)
    if FIRST:
        col_max = _col_max(logits, strides, problem, cols, N, K, BLOCK_N, BLOCK_K)
        tl.store(col_maxes + problem * K + cols, col_max, mask=cols < K)
    else:
        col_max = tl.load(col_maxes + problem * K + cols, mask=cols < K, other=0.0)

    peak = tl.full([BLOCK_K], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_K], tl.float32)
    for start in range(0, N, BLOCK_N):
        rows = tiles.span(start, BLOCK_N)
        scores = _scores(logits, strides, problem, rows, cols, col_max, scale, N, K)
        if not FIRST:
            scores -= tl.load(row_peaks + problem * N + rows, mask=rows < N, other=0.0)[:, None]
            scores -= tl.load(row_logs + problem * N + rows, mask=rows < N, other=0.0)[:, None]
        peak, total = tiles.extend_log_sum(peak, total, tl.where(rows[:, None] < N, scores, -float("inf")), 0)
    col_term = _log_prior(prior, prior_strides, problem, cols, K) - peak - tl.log(total)
    tl.store(col_terms + problem * K + cols, col_term, mask=cols < K)


@triton.jit
def _column_scaled(
    logits: tl.tensor, strides: tl.tuple, col_maxes: tl.tensor, col_terms: tl.tensor, problem: int,
    rows: tl.tensor, cols: tl.tensor, scale: float, N: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    col_max = tl.load(col_maxes + problem * K + cols, mask=cols < K, other=0.0)
    col_term = tl.load(col_terms + problem * K + cols, mask=cols < K, other=-float("inf"))
    return _scores(logits, strides, problem, rows, cols, col_max, scale, N, K) + col_term[None, :]


@triton.jit
def _rows_kernel(
    logits: tl.tensor, strides: tl.tuple, col_maxes: tl.tensor, col_terms: tl.tensor,
    row_peaks: tl.tensor, row_logs: tl.tensor, out: tl.tensor, scale: float,
    N: tl.constexpr, K: tl.constexpr, LAST: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Scale one block of rows of a large problem, and in the last iteration write them out."""
    problem, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    rows = tiles.span(row_block * BLOCK_N, BLOCK_N)
    peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        cols = tiles.span(start, BLOCK_K)
        scores = _column_scaled(logits, strides, col_maxes, col_terms, problem, rows, cols, scale, N, K)
        peak, total = tiles.extend_log_sum(peak, total, scores, 1)

    if LAST:
        for start in range(0, K, BLOCK_K):
            cols = tiles.span(start, BLOCK_K)
            scores = _column_scaled(logits, strides, col_maxes, col_terms, problem, rows, cols, scale, N, K)
            tiles.store(out, problem, rows, cols, N, K, tl.exp(scores - peak[:, None]) / total[:, None])
    else:
        # Stored apart, because a peak can be so large that their sum would round the logarithm away.
        tl.store(row_peaks + problem * N + rows, peak, mask=rows < N)
        tl.store(row_logs + problem * N + rows, tl.log(total), mask=rows < N)


@torch.library.custom_op("comex::sinkhorn", mutates_args=())
def sinkhorn(logits: Tensor, prior: Tensor | None, epsilon: float, iters: int) -> Tensor:
    out = buffer(logits, *logits.shape)
    stack, strides = matrices(logits)
    weights = (None, (0, 0, 0)) if prior is None else matrices(prior)
    problems, n, k = stack.shape

    if k <= WHOLE_CLUSTERS and n * k <= WHOLE_CELLS:
        block_k = block(k, WHOLE_CLUSTERS)
        launch(
            _whole_kernel, problems, stack, strides, *weights, out, 1 / epsilon, n, k, iters,
            BLOCK_N=block(n, 4096 // block_k, least=8), BLOCK_K=block_k, num_warps=8,
        )  # fmt: skip
        return out

    terms = buffer(out, problems, k), buffer(out, problems, k), buffer(out, problems, n), buffer(out, problems, n)
    for iteration in range(iters):
        launch(
            _columns_kernel, problems * triton.cdiv(k, 32), stack, strides, *weights, *terms, 1 / epsilon, n, k,
            FIRST=iteration == 0, BLOCK_N=128, BLOCK_K=32, num_warps=8,
        )  # fmt: skip
        launch(
            _rows_kernel, problems * triton.cdiv(n, 16), stack, strides, *terms, out, 1 / epsilon, n, k,
            LAST=iteration == iters - 1, BLOCK_N=16, BLOCK_K=block(k, 256), num_warps=8,
        )  # fmt: skip
    return out


@sinkhorn.register_fake
def _sinkhorn_shape(logits: Tensor, prior: Tensor | None, epsilon: float, iters: int) -> Tensor:
    return buffer(logits, *logits.shape)
