"""Queue aggregation's kernels: attention over the queue with an online softmax, then mixing and sharpening.

The queue is cut into spans, and a program attends to one span for one block of rows, as in flash-decoding.
It adds each tile's share to its part in memory, and not in registers. So one tile of similarities serves any
number of clusters or features, and none is computed twice.
"""

import triton
import triton.language as tl

from comex_kernels import plain
from comex_kernels.fused import tiles

MIXTURE_FLOOR = tl.constexpr(plain.MIXTURE_FLOOR)


@triton.jit
def _place(N: tl.constexpr, Q: tl.constexpr, SPAN: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's problem, its part among those of all problems, its rows, and its span's start and end."""
    part, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    problem, span = tiles.split(part, tl.cdiv(Q, SPAN))
    return problem, part, tiles.span(row_block * BLOCK_N, BLOCK_N), span * SPAN, tl.minimum((span + 1) * SPAN, Q)


@triton.jit
def _products(
    left: tl.tensor, left_strides: tl.tuple, queue: tl.tensor, queue_strides: tl.tuple, problem: int,
    rows: tl.tensor, slots: tl.tensor, N: tl.constexpr, Q: tl.constexpr, WIDTH: tl.constexpr,
    PRECISION: tl.constexpr, DEEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of `left @ queue.mT`."""
    products = tl.zeros([rows.shape[0], slots.shape[0]], tl.float32)
    for start in range(0, WIDTH, DEEP):
        terms = tiles.span(start, DEEP)
        own = tiles.load(left, left_strides, problem, rows, terms, N, WIDTH)
        stored = tiles.load(queue, queue_strides, problem, slots, terms, Q, WIDTH)
        products = tiles.dot(own, tl.trans(stored), products, PRECISION)
    return products


@triton.jit
def _add_to_part(
    parts: tl.tensor, part: int, kept: tl.tensor, is_begun: tl.tensor, weights: tl.tensor,
    queue: tl.tensor, queue_strides: tl.tuple, problem: int, rows: tl.tensor, slots: tl.tensor,
    N: tl.constexpr, Q: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr, WIDE: tl.constexpr,
    HAS_MANY_TILES: tl.constexpr,
) -> None:  # fmt: skip
    """`part = kept * part + weights @ queue[slots]`"""
    if HAS_MANY_TILES:
        tl.debug_barrier()  # A thread reads what another one stored for the tile before.
    for start in range(0, WIDTH, WIDE):
        cols = tiles.span(start, WIDE)
        stored = tiles.load(queue, queue_strides, problem, slots, cols, Q, WIDTH)
        total = tiles.dot(weights, stored, tl.zeros([rows.shape[0], WIDE], tl.float32), PRECISION)
        if HAS_MANY_TILES:
            total += kept * tiles.load_so_far(parts, part, rows, cols, N, WIDTH, is_begun)
            tl.debug_barrier()  # And it may store where another has yet to read.
        tiles.store(parts, part, rows, cols, N, WIDTH, total)


@triton.jit
def attend_kernel(
    feats: tl.tensor, feat_strides: tl.tuple, keys: tl.tensor, key_strides: tl.tuple,
    values: tl.tensor, value_strides: tl.tuple, parts: tl.tensor, part_sums: tl.tensor, scale: float,
    N: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
    SPAN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_Q: tl.constexpr, DEEP: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """One span's weighted sum of values, and the peak and total of its weights."""
    problem, part, rows, first, end = _place(N, Q, SPAN, BLOCK_N)
    peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, SPAN, BLOCK_Q):
        slots = tiles.span(first + start, BLOCK_Q)
        products = _products(feats, feat_strides, keys, key_strides, problem, rows, slots, N, Q, D, PRECISION, DEEP)
        similarities = tl.where(slots[None, :] < end, products * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(similarities, 1))
        weights, decay = tl.exp(similarities - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        _add_to_part(
            parts, part, decay[:, None], start > 0, weights, values, value_strides, problem, rows, slots,
            N, Q, K, PRECISION, WIDE, SPAN > BLOCK_Q,
        )  # fmt: skip
    tl.store(part_sums + 2 * part * N + rows, peak, mask=rows < N)
    tl.store(part_sums + (2 * part + 1) * N + rows, total, mask=rows < N)


@triton.jit
def _log_sharpened(
    own: tl.tensor, neighbours: tl.tensor, cols: tl.tensor, alpha: float, power: float, K: tl.constexpr
) -> tl.tensor:
    mixture = tl.maximum(alpha * own + (1 - alpha) * neighbours, MIXTURE_FLOOR, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(cols[None, :] < K, tl.log(mixture) * power, -float("inf"))


@triton.jit
def merge_kernel(
    parts: tl.tensor, part_sums: tl.tensor, targets: tl.tensor, target_strides: tl.tuple, ready: tl.tensor,
    out: tl.tensor, neighbours: tl.tensor, log_sums: tl.tensor, alpha: float, power: float,
    SPANS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Join the spans' softmaxes into the neighbours' targets, then mix and sharpen."""
    problem, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    rows = tiles.span(row_block * BLOCK_N, BLOCK_N)
    sums = part_sums + 2 * problem * SPANS * N + rows
    peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_N], tl.float32)
    for span in tl.range(SPANS, loop_unroll_factor=4):
        span_peak = tl.load(sums + 2 * span * N, mask=rows < N, other=0.0)
        span_total = tl.load(sums + (2 * span + 1) * N, mask=rows < N, other=1.0)
        new_peak = tl.maximum(peak, span_peak)
        peak, total = new_peak, total * tl.exp(peak - new_peak) + span_total * tl.exp(span_peak - new_peak)
    tl.store(log_sums + problem * N + rows, peak + tl.log(total), mask=rows < N)

    sharp_peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
    sharp_total = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        cols = tiles.span(start, BLOCK_K)
        mean = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
        for span in tl.range(SPANS, loop_unroll_factor=4):
            share = tl.exp(tl.load(sums + 2 * span * N, mask=rows < N, other=0.0) - peak)
            mean += share[:, None] * tiles.load_dense(parts, problem * SPANS + span, rows, cols, N, K)
        mean /= total[:, None]
        tiles.store(neighbours, problem, rows, cols, N, K, mean)
        if targets is None:
            tiles.store(out, problem, rows, cols, N, K, mean)
        else:
            own = tiles.load(targets, target_strides, problem, rows, cols, N, K).to(tl.float32)
            logs = _log_sharpened(own, mean, cols, alpha, power, K)
            sharp_peak, sharp_total = tiles.extend_log_sum(sharp_peak, sharp_total, logs, 1)

    if targets is not None:
        tl.debug_barrier()  # Below, a thread reads neighbours that another thread of this program wrote.
        for start in range(0, K, BLOCK_K):
            cols = tiles.span(start, BLOCK_K)
            own = tiles.load(targets, target_strides, problem, rows, cols, N, K).to(tl.float32)
            logs = _log_sharpened(own, tiles.load_dense(neighbours, problem, rows, cols, N, K), cols, alpha, power, K)
            sharpened = tl.exp(logs - sharp_peak[:, None]) / sharp_total[:, None]
            if ready is not None:
                sharpened = tl.where(tl.load(ready), sharpened, own)
            tiles.store(out, problem, rows, cols, N, K, sharpened)


# The result is o = softmax(power * log(m)), of the mixture m = alpha t + (1 - alpha) n. With g as its gradient,
#     dn = (g - g . o) * o / m * power * (1 - alpha)
@triton.jit
def unsharpen_kernel(
    grad: tl.tensor, grad_strides: tl.tuple, targets: tl.tensor, target_strides: tl.tuple, ready: tl.tensor,
    out: tl.tensor, neighbours: tl.tensor, neighbours_grad: tl.tensor, alpha: float, power: float,
    N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Carry the gradient back through sharpening and mixing, to the neighbours' targets."""
    problem, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    rows = tiles.span(row_block * BLOCK_N, BLOCK_N)
    expected = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        cols = tiles.span(start, BLOCK_K)
        g = tiles.load(grad, grad_strides, problem, rows, cols, N, K)
        expected += tl.sum(g * tiles.load_dense(out, problem, rows, cols, N, K), 1)

    for start in range(0, K, BLOCK_K):
        cols = tiles.span(start, BLOCK_K)
        g = tiles.load(grad, grad_strides, problem, rows, cols, N, K)
        own = tiles.load(targets, target_strides, problem, rows, cols, N, K).to(tl.float32)
        mixture = alpha * own + (1 - alpha) * tiles.load_dense(neighbours, problem, rows, cols, N, K)
        flows = mixture >= MIXTURE_FLOOR
        if ready is not None:
            flows &= tl.load(ready)
        slope = tiles.load_dense(out, problem, rows, cols, N, K) / tl.maximum(mixture, MIXTURE_FLOOR)
        g = tl.where(flows, (g - expected[:, None]) * slope * (power * (1 - alpha)), 0.0)
        tiles.store(neighbours_grad, problem, rows, cols, N, K, g)


# The neighbours' targets are n = p V, with p = softmax(scale * f K^T). With g as their gradient, dp = g V^T, and
# p . dp = g . n, which needs no pass over the queue. So
#     df = scale * (p * (g V^T - g . n)) K
@triton.jit
def feats_grad_kernel(
    grad: tl.tensor, grad_strides: tl.tuple, feats: tl.tensor, feat_strides: tl.tuple,
    keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple,
    neighbours: tl.tensor, log_sums: tl.tensor, parts: tl.tensor, scale: float,
    N: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
    SPAN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_Q: tl.constexpr, DEEP: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """From the gradient of the neighbours' targets to one span's part of that of the features."""
    problem, part, rows, first, end = _place(N, Q, SPAN, BLOCK_N)
    log_sum = tl.load(log_sums + problem * N + rows, mask=rows < N, other=0.0)
    terms = tl.zeros([BLOCK_N, DEEP], tl.float32)
    for start in range(0, K, DEEP):
        cols = tiles.span(start, DEEP)
        g = tiles.load(grad, grad_strides, problem, rows, cols, N, K)
        terms += g * tiles.load_dense(neighbours, problem, rows, cols, N, K)
    expected = tl.sum(terms, 1)

    for start in range(0, SPAN, BLOCK_Q):
        slots = tiles.span(first + start, BLOCK_Q)
        products = _products(feats, feat_strides, keys, key_strides, problem, rows, slots, N, Q, D, PRECISION, DEEP)
        weights = tl.exp(tl.where(slots[None, :] < end, products * scale - log_sum[:, None], -float("inf")))
        pull = _products(grad, grad_strides, values, value_strides, problem, rows, slots, N, Q, K, PRECISION, DEEP)
        products_grad = weights * (pull - expected[:, None]) * scale
        _add_to_part(
            parts, part, 1.0, start > 0, products_grad, keys, key_strides, problem, rows, slots,
            N, Q, D, PRECISION, WIDE, SPAN > BLOCK_Q,
        )  # fmt: skip


@triton.jit
def sum_parts_kernel(
    parts: tl.tensor, out: tl.tensor, SPANS: tl.constexpr, CELLS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    problem, cell_block = tiles.split(tl.program_id(0), tl.cdiv(CELLS, BLOCK))
    cells = tiles.span(cell_block * BLOCK, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for span in tl.range(SPANS, loop_unroll_factor=4):
        total += tl.load(parts + (problem * SPANS + span) * CELLS + cells, mask=cells < CELLS, other=0.0)
    tl.store(out + problem * CELLS + cells, total, mask=cells < CELLS)
