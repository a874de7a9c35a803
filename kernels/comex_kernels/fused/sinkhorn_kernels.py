"""Sinkhorn-Knopp's kernels. Every exponential follows a shift, so no epsilon overflows.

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
    logits: tl.tensor, STRIDES: tl.constexpr, problem: int, rows: tl.tensor, cols: tl.tensor,
    N: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A float32 tile, masked beyond the problem's edges. Here rows and columns already have the tile's axes."""
    pointers = logits + problem * STRIDES[0] + rows * STRIDES[1] + cols * STRIDES[2]
    return tl.load(pointers, mask=(rows < N) & (cols < K), other=-float("inf")).to(tl.float32)


@triton.jit
def _nonzero(total: tl.tensor) -> tl.tensor:
    """1 for a total of 0, so that a masked row or column stays masked."""
    return tl.where(total == 0, 1.0, total)


@triton.jit
def _prior(prior: tl.tensor, problem: int, cols: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """The weights and their logarithms."""
    if prior is None:
        weights, logs = 1.0, 0.0
    else:
        weights = tl.load(prior + problem * K + cols, mask=cols < K, other=0.0)
        logs = tl.where(weights == 0, -float("inf"), tl.log(_nonzero(weights)))
    return weights, logs


@triton.jit
def _load_sums(sums: tl.tensor, index: int, places: tl.tensor, LENGTH: tl.constexpr) -> tl.tuple:
    """The peaks as shifts, and the totals."""
    pointers = sums + 2 * index * LENGTH + places
    peak = tl.load(pointers, mask=places < LENGTH, other=0.0)
    return tiles.as_shift(peak), _nonzero(tl.load(pointers + LENGTH, mask=places < LENGTH, other=0.0))


@triton.jit
def _store_sums(
    sums: tl.tensor, index: int, places: tl.tensor, LENGTH: tl.constexpr, peak: tl.tensor, total: tl.tensor
) -> None:
    pointers = sums + 2 * index * LENGTH + places
    tl.store(pointers, peak, mask=places < LENGTH)
    tl.store(pointers + LENGTH, total, mask=places < LENGTH)


@triton.jit
def _columns(first_sums: tl.tensor, col_sums: tl.tensor, problem: int, cols: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """The columns' maxima, and the logarithms of their scores' last sums. `col_sums` is None at first."""
    col_max, total = _load_sums(first_sums, problem, cols, K)
    peak = 0.0
    if col_sums is not None:
        peak, total = _load_sums(col_sums, problem, cols, K)
    return col_max, tl.log(total) + peak


@triton.jit
def _scores(tile: tl.tensor, col_max: tl.tensor, scale: float, term: tl.tensor) -> tl.tensor:
    """With a term added. Sums and the plan must round this alike, so the compiler has no choice about fusing it."""
    return tl.fma(tile - col_max, scale, term)


@triton.jit
def _shifted(
    tile: tl.tensor, row_logs: tl.tensor, log_prior: tl.tensor, scale: float, IS_FRESH: tl.constexpr
) -> tl.tuple:
    """The logarithms of the plan so far, with a maximum of `log_prior` in each column, and what that took from it."""
    col_max = tiles.as_shift(tl.max(tile, 0, keep_dims=True))
    logs, peak = _scores(tile, col_max, scale, row_logs), 0.0
    if not IS_FRESH:
        peak = tiles.as_shift(tl.max(logs, 0, keep_dims=True))
    return logs - peak + log_prior, col_max * scale + peak


@triton.jit
def _exponentials(left: tl.tensor, right: tl.tensor) -> tl.tuple:
    """Of two tiles side by side, less their rows' peaks, and those peaks."""
    peak = tiles.as_shift(tl.maximum(tl.max(left, 1), tl.max(right, 1)))[:, None]
    return (tl.exp(left - peak), tl.exp(right - peak)), peak


@triton.jit
def _iterate(
    both: tl.tuple, priors: tl.tuple, row_logs: tl.tensor, scale: float,
    SHARE: tl.constexpr, IS_FRESH: tl.constexpr, ITERS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The plan's two tiles, their columns' log scales, and the rows' new ones.

    After a shift of the columns and one of the rows, each holds a 1. A few iterations then need only to multiply.
    Columns that sum to their `SHARE` of the rows keep the scales from drifting, which would cost them their digits.
    """
    shifted = [_shifted(both[side], row_logs, priors[side][1], scale, IS_FRESH) for side in (0, 1)]
    matrix, peak = _exponentials(shifted[0][0], shifted[1][0])
    u = tl.exp(peak)
    for _ in tl.static_range(ITERS):
        v = [SHARE * priors[side][0] / _nonzero(tl.sum(matrix[side] * u, 0, keep_dims=True)) for side in (0, 1)]
        u = 1 / _nonzero(tl.sum(matrix[0] * v[0], 1) + tl.sum(matrix[1] * v[1], 1))[:, None]
    scales = [tl.log(_nonzero(v[side])) - shifted[side][1] for side in (0, 1)]
    return [matrix[side] * v[side] * u for side in (0, 1)], scales, row_logs + tl.log(u) - peak


@triton.jit
def resident_kernel(
    logits: tl.tensor, STRIDES: tl.constexpr, prior: tl.tensor, first_sums: tl.tensor, out: tl.tensor,
    scales: tl.tensor, scale: float, N: tl.constexpr, K: tl.constexpr, ITERS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """One program holds a whole problem, as two tiles side by side. Each `GROUP` of iterations has one exponential."""
    problem, rows = tl.program_id(0).to(tl.int64), tiles.span(0, BLOCK_N)[:, None]
    sides = tiles.span(0, LEFT)[None, :], tiles.span(LEFT, RIGHT)[None, :]
    priors, row_logs = [_prior(prior, problem, cols, K) for cols in sides], tl.zeros([BLOCK_N, 1], tl.float32)
    if first_sums is not None:
        both = [_logits(logits, STRIDES, problem, rows, cols, N, K) for cols in sides]
        maxima = [_load_sums(first_sums, problem, cols, K)[0] for cols in sides]
        both, peak = _exponentials(*[_scores(both[side], maxima[side], scale, priors[side][1]) for side in (0, 1)])
        row_logs -= peak + tl.log(_nonzero(tl.sum(both[0], 1) + tl.sum(both[1], 1)))[:, None]
    for _ in range((ITERS - 1) // GROUP):  # Reading the logits again from the cache spares their registers.
        both = [_logits(logits, STRIDES, problem, rows, cols, N, K) for cols in sides]
        row_logs = _iterate(both, priors, row_logs, scale, N / K, False, GROUP)[2]

    both = [_logits(logits, STRIDES, problem, rows, cols, N, K) for cols in sides]
    is_fresh: tl.constexpr = first_sums is None and ITERS <= GROUP
    last = _iterate(both, priors, row_logs, scale, N / K, is_fresh, (ITERS - 1) % GROUP + 1)
    for side in tl.static_range(2):
        cols = sides[side]
        tl.store(out + (problem * N + rows) * K + cols, last[0][side], mask=(rows < N) & (cols < K))
        if scales is not None:
            tl.store(scales + problem * K + cols, last[1][side], mask=cols < K)


@triton.jit
def down_kernel(
    logits: tl.tensor, STRIDES: tl.constexpr, prior: tl.tensor, first_sums: tl.tensor, col_sums: tl.tensor,
    row_sums: tl.tensor, out: tl.tensor, scales: tl.tensor, scale: float, level: float, STAGE: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, BLOCK_N: tl.constexpr, PARTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Scale a chunk of rows, and sum a block of their columns or write its plan. `STAGE` is first, later or plan.

    Without `row_sums` a tile holds whole rows, so one read does it all. It is [PARTS, BLOCK_N, LANES], which gives each
    warp rows of its own. Once the columns have been scaled, no sum of theirs can underflow, so later ones need no peak.
    """
    index, col_block = tiles.split(tl.program_id(0), tl.cdiv(K, PARTS * LANES))
    problem, chunk = tiles.split(index, tl.cdiv(N, CHUNK))
    cols = tiles.span(col_block * PARTS, PARTS)[:, None, None] * LANES + tl.arange(0, LANES)[None, None, :]
    peak_scale = scale
    if first_sums is not None:
        col_max, col_log = _columns(first_sums, col_sums, problem, cols, K)
        term, peak_scale = _prior(prior, problem, cols, K)[1] + level - col_log, 1.0
    peaks = tl.full([PARTS, BLOCK_N, LANES], -float("inf"), tl.float32)
    totals = tl.zeros([PARTS, BLOCK_N, LANES], tl.float32)
    for start in range(0, CHUNK, BLOCK_N):
        rows = tiles.span(chunk * CHUNK + start, BLOCK_N)[None, :, None]
        tile = _logits(logits, STRIDES, problem, rows, cols, N, K)
        if first_sums is not None:
            tile = _scores(tile, col_max, scale, term)
            if row_sums is None:
                row_peak = tiles.as_shift(tl.max(tl.max(tile, 0), 1))[None, :, None]
                row_total = _nonzero(tl.sum(tl.sum(tl.exp(tile - row_peak), 0), 1))[None, :, None]
            else:
                row_peak, row_total = _load_sums(row_sums, problem, rows, N)
            plan = tl.exp(tile - row_peak) * (1 / row_total)
            tile = tile - row_peak - tl.log(row_total)
        if STAGE == "plan":
            tl.store(out + (problem * N + rows) * K + cols, plan, mask=(rows < N) & (cols < K))
        elif STAGE == "later":
            totals += plan
        else:
            shift = tiles.as_shift(tl.maximum(peaks, tile))
            totals = totals * tl.exp((peaks - shift) * peak_scale) + tl.exp((tile - shift) * peak_scale)
            peaks = tl.maximum(peaks, tile)

    if STAGE != "plan":
        peak = 0.0
        if STAGE == "first":
            peak = tl.max(peaks, 1, keep_dims=True)
            totals *= tl.exp((peaks - tiles.as_shift(peak)) * peak_scale)
        if first_sums is not None:
            peak -= tiles.as_shift(term)
        _store_sums(out, index, cols, K, peak, tl.sum(totals, 1, keep_dims=True))
    elif scales is not None:
        tl.store(scales + problem * K + cols, -col_max * scale - col_log, mask=(cols < K) & (chunk == 0))


@triton.jit
def across_kernel(
    logits: tl.tensor, STRIDES: tl.constexpr, prior: tl.tensor, first_sums: tl.tensor, col_sums: tl.tensor,
    row_sums: tl.tensor, out: tl.tensor, scale: float, level: float, SUMS_COLUMNS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, CHUNK: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Scale a chunk of columns, and sum a block of their rows.

    With `SUMS_COLUMNS` a tile holds whole columns, whose new sums it finds first, so one read does a whole iteration.
    """
    index, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    problem, chunk = tiles.split(index, tl.cdiv(K, CHUNK))
    rows = tiles.span(row_block * BLOCK_N, BLOCK_N)
    peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, CHUNK, BLOCK_K):
        cols = tiles.span(chunk * CHUNK + start, BLOCK_K)[None, :]
        tile = _logits(logits, STRIDES, problem, rows[:, None], cols, N, K)
        if not SUMS_COLUMNS:
            col_max, col_log = _columns(first_sums, col_sums, problem, cols, K)
        elif row_sums is None:
            col_peak = tl.max(tile, 0, keep_dims=True)
            col_max = tiles.as_shift(col_peak)
            col_total = tl.sum(tl.exp((tile - col_max) * scale), 0, keep_dims=True)
            _store_sums(first_sums, problem, cols, K, col_peak, col_total)
            col_log = tl.log(_nonzero(col_total))
        else:
            col_max = _load_sums(first_sums, problem, cols, K)[0]
            row_peak, row_total = _load_sums(row_sums, problem, rows[:, None], N)
            logs = _scores(tile, col_max, scale, -row_peak) - tl.log(row_total)
            col_peak = tiles.as_shift(tl.max(logs, 0, keep_dims=True))
            col_total = tl.sum(tl.exp(logs - col_peak), 0, keep_dims=True)
            _store_sums(col_sums, problem, cols, K, col_peak, col_total)
            col_log = tl.log(_nonzero(col_total)) + col_peak
        tile = _scores(tile, col_max, scale, _prior(prior, problem, cols, K)[1] + level - col_log)
        peak, total = tiles.extend_log_sum(peak, total, tile)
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
