"""Sinkhorn-Knopp's kernels. They work in the log domain, so no epsilon overflows.

A problem that is spread over the device never stores its plan between iterations. It stores *sums*: for each row or
column a peak and a total, whose log-sum-exp is `peak + log(total)`. The two stay apart, because a peak can be so large
that adding would round the logarithm away. A tensor of sums is [problems, chunks, 2, length].

*Scores* are the logits less their column's maximum, over epsilon. That shift keeps the columns' terms small, and so
exact in float32. The maxima are the peaks of `first_sums`, the first iteration's column sums.
"""

import triton
import triton.language as tl

from comex_kernels.fused import tiles


@triton.jit
def _logits(
    logits: tl.tensor, strides: tl.tuple, problem: int, rows: tl.tensor, cols: tl.tensor,
    N: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A float32 tile, masked beyond the problem's edges."""
    pointers = logits + problem * strides[0] + rows[:, None] * strides[1] + cols[None, :] * strides[2]
    return tl.load(pointers, mask=(rows[:, None] < N) & (cols[None, :] < K), other=-float("inf")).to(tl.float32)


@triton.jit
def _log(total: tl.tensor) -> tl.tensor:
    """0 for a total of 0, so that a masked row or column stays masked."""
    return tl.log(tl.where(total == 0, 1.0, total))


@triton.jit
def _log_prior(prior: tl.tensor, strides: tl.tuple, problem: int, cols: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if prior is None:
        logs = tl.zeros([cols.shape[0]], tl.float32)
    else:
        weights = tl.load(prior + problem * strides[0] + cols * strides[2], mask=cols < K, other=0.0).to(tl.float32)
        logs = tl.where(weights == 0, -float("inf"), _log(weights))
    return logs


@triton.jit
def _load_sums(sums: tl.tensor, index: int, places: tl.tensor, LENGTH: tl.constexpr) -> tl.tuple:
    """The peaks as shifts, and the totals' logarithms."""
    pointers = sums + 2 * index * LENGTH + places
    peak = tl.load(pointers, mask=places < LENGTH, other=0.0)
    return tiles.as_shift(peak), _log(tl.load(pointers + LENGTH, mask=places < LENGTH, other=0.0))


@triton.jit
def _store_sums(
    sums: tl.tensor, index: int, places: tl.tensor, LENGTH: tl.constexpr, peak: tl.tensor, total: tl.tensor
) -> None:
    pointers = sums + 2 * index * LENGTH + places
    tl.store(pointers, peak, mask=places < LENGTH)
    tl.store(pointers + LENGTH, total, mask=places < LENGTH)


@triton.jit
def _row_scaled(
    tile: tl.tensor, first_sums: tl.tensor, row_sums: tl.tensor, problem: int, rows: tl.tensor, cols: tl.tensor,
    scale: float, N: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    col_max, _ = _load_sums(first_sums, problem, cols, K)
    row_peak, row_log = _load_sums(row_sums, problem, rows, N)
    return (tile - col_max[None, :]) * scale - row_peak[:, None] - row_log[:, None]


@triton.jit
def _column_scaled(
    tile: tl.tensor, log_prior: tl.tensor, first_sums: tl.tensor, col_sums: tl.tensor, problem: int, cols: tl.tensor,
    scale: float, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`col_sums` is None in the first iteration."""
    col_max, col_log = _load_sums(first_sums, problem, cols, K)
    if col_sums is not None:
        col_peak, col_log = _load_sums(col_sums, problem, cols, K)
        col_log += col_peak
    return _add_term(tile, col_max, scale, log_prior - col_log)


@triton.jit
def _add_term(tile: tl.tensor, col_max: tl.tensor, scale: float, col_term: tl.tensor) -> tl.tensor:
    """The rows' sums and the plan must round this alike, so the compiler is left no choice about fusing it."""
    return tl.fma(tile - col_max[None, :], scale, col_term[None, :])


@triton.jit
def _with_columns_scaled(logs: tl.tensor, scale: float, log_prior: tl.tensor) -> tl.tensor:
    logs = (logs - tiles.as_shift(tl.max(logs, 0))[None, :]) * scale
    return logs + (log_prior - _log(tl.sum(tl.exp(logs), 0)))[None, :]


@triton.jit
def resident_kernel(
    logits: tl.tensor, strides: tl.tuple, prior: tl.tensor, prior_strides: tl.tuple, out: tl.tensor, scale: float,
    N: tl.constexpr, K: tl.constexpr, ITERS: tl.constexpr, RIGHT_K: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program reads a problem once, keeps it in registers through every iteration, and writes it once.

    It holds two tiles side by side, so that 150 clusters take the registers of 128 + 32 and not those of 256.
    """
    problem = tl.program_id(0).to(tl.int64)
    rows, left_cols, right_cols = tiles.span(0, BLOCK_N), tiles.span(0, BLOCK_K), tiles.span(BLOCK_K, RIGHT_K)
    left = _logits(logits, strides, problem, rows, left_cols, N, K)
    right = _logits(logits, strides, problem, rows, right_cols, N, K)
    left_prior = _log_prior(prior, prior_strides, problem, left_cols, K)
    right_prior = _log_prior(prior, prior_strides, problem, right_cols, K)
    for iteration in range(ITERS):
        factor = tl.where(iteration == 0, scale, 1.0)
        left, right = _with_columns_scaled(left, factor, left_prior), _with_columns_scaled(right, factor, right_prior)
        peak = tiles.as_shift(tl.maximum(tl.max(left, 1), tl.max(right, 1)))[:, None]
        left, right = left - peak, right - peak
        log_total = _log(tl.sum(tl.exp(left), 1) + tl.sum(tl.exp(right), 1))[:, None]
        left, right = left - log_total, right - log_total
    tiles.store(out, problem, rows, left_cols, N, K, tl.exp(left))
    tiles.store(out, problem, rows, right_cols, N, K, tl.exp(right))


@triton.jit
def columns_kernel(
    logits: tl.tensor, strides: tl.tuple, first_sums: tl.tensor, row_sums: tl.tensor, out: tl.tensor, scale: float,
    N: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Sum one block of columns over one chunk of rows. `row_sums` is None in the first iteration."""
    index, col_block = tiles.split(tl.program_id(0), tl.cdiv(K, BLOCK_K))
    problem, chunk = tiles.split(index, tl.cdiv(N, CHUNK))
    cols = tiles.span(col_block * BLOCK_K, BLOCK_K)
    peak = tl.full([BLOCK_K], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_K], tl.float32)
    for start in range(0, CHUNK, BLOCK_N):
        rows = tiles.span(chunk * CHUNK + start, BLOCK_N)
        tile = _logits(logits, strides, problem, rows, cols, N, K)
        if row_sums is None:
            new_peak = tl.maximum(peak, tl.max(tile, 0))
            shift = tiles.as_shift(new_peak)
            total = total * tl.exp((peak - shift) * scale) + tl.sum(tl.exp((tile - shift[None, :]) * scale), 0)
            peak = new_peak
        else:
            tile = _row_scaled(tile, first_sums, row_sums, problem, rows, cols, scale, N, K)
            peak, total = tiles.extend_log_sum(peak, total, tile, 0)
    _store_sums(out, index, cols, K, peak, total)


@triton.jit
def rows_kernel(
    logits: tl.tensor, strides: tl.tuple, prior: tl.tensor, prior_strides: tl.tuple,
    first_sums: tl.tensor, col_sums: tl.tensor, out: tl.tensor, scale: float,
    N: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Sum one block of rows over one chunk of columns."""
    index, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    problem, chunk = tiles.split(index, tl.cdiv(K, CHUNK))
    rows = tiles.span(row_block * BLOCK_N, BLOCK_N)
    peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, CHUNK, BLOCK_K):
        cols = tiles.span(chunk * CHUNK + start, BLOCK_K)
        tile = _logits(logits, strides, problem, rows, cols, N, K)
        log_prior = _log_prior(prior, prior_strides, problem, cols, K)
        tile = _column_scaled(tile, log_prior, first_sums, col_sums, problem, cols, scale, K)
        peak, total = tiles.extend_log_sum(peak, total, tile, 1)
    _store_sums(out, index, rows, N, peak, total)


@triton.jit
def strips_kernel(
    logits: tl.tensor, strides: tl.tuple, prior: tl.tensor, prior_strides: tl.tuple,
    first_sums: tl.tensor, col_sums: tl.tensor, row_sums: tl.tensor, out: tl.tensor, scale: float,
    N: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """A whole iteration on one chunk of columns. A tile holds every row, so one read gives both kinds of sums."""
    index = tl.program_id(0).to(tl.int64)
    problem, chunk = tiles.split(index, tl.cdiv(K, CHUNK))
    rows = tiles.span(0, BLOCK_N)
    peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, CHUNK, BLOCK_K):
        cols = tiles.span(chunk * CHUNK + start, BLOCK_K)
        tile = _logits(logits, strides, problem, rows, cols, N, K)
        if row_sums is None:
            col_peak = tl.max(tile, 0)
            col_max = tiles.as_shift(col_peak)
            col_total = tl.sum(tl.exp((tile - col_max[None, :]) * scale), 0)
            _store_sums(first_sums, problem, cols, K, col_peak, col_total)
            col_log = _log(col_total)
        else:
            col_max, _ = _load_sums(first_sums, problem, cols, K)
            scaled = _row_scaled(tile, first_sums, row_sums, problem, rows, cols, scale, N, K)
            col_peak = tiles.as_shift(tl.max(scaled, 0))
            col_total = tl.sum(tl.exp(scaled - col_peak[None, :]), 0)
            _store_sums(col_sums, problem, cols, K, col_peak, col_total)
            col_log = _log(col_total) + col_peak
        tile = _add_term(tile, col_max, scale, _log_prior(prior, prior_strides, problem, cols, K) - col_log)
        peak, total = tiles.extend_log_sum(peak, total, tile, 1)
    _store_sums(out, index, rows, N, peak, total)


@triton.jit
def merge_kernel(
    sums: tl.tensor, out: tl.tensor, scale: float,
    CHUNKS: tl.constexpr, LENGTH: tl.constexpr, BLOCK_CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Join the chunks' sums, whose peaks count `scale` times."""
    problem, place_block = tiles.split(tl.program_id(0), tl.cdiv(LENGTH, BLOCK))
    chunks, places = tiles.span(0, BLOCK_CHUNKS), tiles.span(place_block * BLOCK, BLOCK)
    pointers = sums + 2 * (problem * CHUNKS + chunks[:, None]) * LENGTH + places[None, :]
    inside = (chunks[:, None] < CHUNKS) & (places[None, :] < LENGTH)
    peaks, totals = tl.load(pointers, inside, other=-float("inf")), tl.load(pointers + LENGTH, inside, other=0.0)
    peak = tl.max(peaks, 0)
    total = tl.sum(totals * tl.exp((peaks - tiles.as_shift(peak)[None, :]) * scale), 0)
    _store_sums(out, problem, places, LENGTH, peak, total)


@triton.jit
def plan_kernel(
    logits: tl.tensor, strides: tl.tuple, prior: tl.tensor, prior_strides: tl.tuple,
    first_sums: tl.tensor, col_sums: tl.tensor, row_sums: tl.tensor, out: tl.tensor, scale: float,
    N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile of the plan."""
    problem, position = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N) * tl.cdiv(K, BLOCK_K))
    rows, cols = tiles.place(position, K, BLOCK_N, BLOCK_K)
    tile = _logits(logits, strides, problem, rows, cols, N, K)
    log_prior = _log_prior(prior, prior_strides, problem, cols, K)
    tile = _column_scaled(tile, log_prior, first_sums, col_sums, problem, cols, scale, K)
    row_peak, row_log = _load_sums(row_sums, problem, rows, N)
    tiles.store(out, problem, rows, cols, N, K, tl.exp(tile - row_peak[:, None] - row_log[:, None]))
