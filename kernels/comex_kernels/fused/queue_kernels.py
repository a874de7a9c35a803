"""Queue aggregation's kernels: attention over the queue with an online softmax, then mixing and sharpening.

The queue is cut into spans, and a program attends to one span for one block of rows, as in flash-decoding. Its sums
stay in registers. It also holds its rows' first `DEEP` features, so at the usual widths the loop only loads the queue
and multiplies. Wider rows are read again for each tile, and a result that is too wide is shared among programs.

Every operand is *packed* as [problems, rows, 2, width]: a high and a low half of each row, in bfloat16. A slot of the
queue holds its key, and from column `VALUES` on its value.
"""

import triton
import triton.language as tl

from comex_kernels import plain
from comex_kernels.fused import tiles

MIXTURE_FLOOR = tl.constexpr(plain.MIXTURE_FLOOR)


@triton.jit
def _store_halves(
    packed: tl.tensor, problem: int, rows: tl.tensor, cols: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:  # fmt: skip
    high, low = tiles.halves(tile)
    pointers = packed + (problem * N + rows[:, None]) * (2 * WIDTH) + cols[None, :]
    tl.store(pointers, high, mask=(rows[:, None] < N) & (cols[None, :] < WIDTH))
    tl.store(pointers + WIDTH, low, mask=(rows[:, None] < N) & (cols[None, :] < WIDTH))


@triton.jit
def pack_kernel(
    keys: tl.tensor, KEY_STRIDES: tl.constexpr, values: tl.tensor, VALUE_STRIDES: tl.constexpr, packed: tl.tensor,
    N: tl.constexpr, D: tl.constexpr, K: tl.constexpr, VALUES: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    problem, position = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N) * tl.cdiv(WIDTH, BLOCK))
    rows, cols = tiles.place(position, WIDTH, BLOCK_N, BLOCK)
    tile = tiles.load(keys, KEY_STRIDES, problem, rows, cols, N, D).to(tl.float32)
    if values is not None:
        clusters = tl.where(cols < VALUES, K, cols - VALUES)
        tile += tiles.load(values, VALUE_STRIDES, problem, rows, clusters, N, K).to(tl.float32)
    _store_halves(packed, problem, rows, cols, N, WIDTH, tile)


@triton.jit
def _place(N: tl.constexpr, Q: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr) -> tl.tuple:
    """This program's problem, its part among those of all problems, its rows, first slot, and block of the result.

    Places within a problem are int32, which leaves the registers to the sums.
    """
    part, row_block = tiles.split(tl.program_id(0) // BLOCKS, tl.cdiv(N, ROWS))
    problem, span = tiles.split(part, tl.cdiv(Q, SPAN))
    rows = row_block.to(tl.int32) * ROWS + tl.arange(0, ROWS)
    return problem, part, rows, span.to(tl.int32) * SPAN, tl.program_id(0) % BLOCKS if BLOCKS > 1 else 0


@triton.jit
def _halves(
    packed: tl.tensor, rows: tl.tensor, first: int, COUNT: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Of `COUNT` columns."""
    cols = first + tl.arange(0, COUNT)[None, :]
    pointers, inside = packed + rows[:, None] * (2 * WIDTH) + cols, (rows[:, None] < N) & (cols < WIDTH)
    return tl.load(pointers, mask=inside, other=0.0), tl.load(pointers + WIDTH, mask=inside, other=0.0)


@triton.jit
def _add_products(own: tl.tuple, stored: tl.tuple, total: tl.tensor) -> tl.tensor:
    return tiles.dot_halves(own, (tl.trans(stored[0]), tl.trans(stored[1])), total)


@triton.jit
def _rest_of_products(
    left: tl.tensor, rows: tl.tensor, queue: tl.tensor, slots: tl.tensor, HELD: tl.constexpr, FIRST: tl.constexpr,
    COUNT: tl.constexpr, N: tl.constexpr, Q: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of `left @ queue[:, FIRST : FIRST + COUNT].mT`, without the terms that the program holds."""
    total = tl.zeros([rows.shape[0], slots.shape[0]], tl.float32)
    if HELD < COUNT:
        for start in range(HELD, COUNT, 32):
            stored = _halves(queue, slots, FIRST + start, 32, Q, WIDTH)
            total = _add_products(_halves(left, rows, start, 32, N, COUNT), stored, total)
    return total


@triton.jit
def _store_part(
    parts: tl.tensor, part: int, rows: tl.tensor, first: int, N: tl.constexpr, WIDTH: tl.constexpr, tile: tl.tensor
) -> None:
    tiles.store(parts + part * N * WIDTH, 0, rows, first + tl.arange(0, tile.shape[1]), N, WIDTH, tile)


@triton.jit
def attend_kernel(
    feats: tl.tensor, queue: tl.tensor, parts: tl.tensor, part_sums: tl.tensor, scale: float,
    N: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, K: tl.constexpr, VALUES: tl.constexpr, WIDTH: tl.constexpr,
    SPAN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_Q: tl.constexpr, DEEP: tl.constexpr,
    LEFT: tl.constexpr, RIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """One span's weighted sum of values, in two tiles side by side, and the peak and total of its weights."""
    problem, part, rows, first, col_block = _place(N, Q, SPAN, BLOCK_N, (K + LEFT + RIGHT - 1) // (LEFT + RIGHT))
    feats, queue = feats + problem * N * (2 * VALUES), queue + problem * Q * (2 * WIDTH)
    held, col = _halves(feats, rows, 0, DEEP, N, VALUES), col_block * (LEFT + RIGHT)
    peak, total = tl.full([BLOCK_N], -float("inf"), tl.float32), tl.zeros([BLOCK_N], tl.float32)
    left, right = tl.zeros([BLOCK_N, LEFT], tl.float32), tl.zeros([BLOCK_N, RIGHT], tl.float32)
    for start in range(0, SPAN, BLOCK_Q):
        slots = first + start + tl.arange(0, BLOCK_Q)
        products = _rest_of_products(feats, rows, queue, slots, DEEP, 0, VALUES, N, Q, WIDTH)
        products = _add_products(held, _halves(queue, slots, 0, DEEP, Q, WIDTH), products)
        similarities = tl.where(slots[None, :] < Q, products * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(similarities, 1))
        weights, decay = tl.exp(similarities - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        both = tiles.halves(weights)
        values = _halves(queue, slots, VALUES + col, LEFT, Q, WIDTH)
        left = tiles.dot_halves(both, values, left * decay[:, None])
        values = _halves(queue, slots, VALUES + col + LEFT, RIGHT, Q, WIDTH)
        right = tiles.dot_halves(both, values, right * decay[:, None])
    _store_part(parts, part, rows, col, N, K, left)
    _store_part(parts, part, rows, col + LEFT, N, K, right)
    tl.store(part_sums + 2 * part * N + rows, peak, mask=(rows < N) & (col_block == 0))
    tl.store(part_sums + (2 * part + 1) * N + rows, total, mask=(rows < N) & (col_block == 0))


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
            sharp_peak, sharp_total = tiles.extend_log_sum(sharp_peak, sharp_total, logs)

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
    out: tl.tensor, neighbours: tl.tensor, neighbours_grad: tl.tensor, means: tl.tensor, alpha: float, power: float,
    N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Carry the gradient back through any sharpening and mixing, to the neighbours' targets. `means` gets dn . n."""
    problem, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    rows = tiles.span(row_block * BLOCK_N, BLOCK_N)
    expected, mean = tl.zeros([BLOCK_N], tl.float32), tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        cols = tiles.span(start, BLOCK_K)
        g = tiles.load(grad, grad_strides, problem, rows, cols, N, K)
        expected += tl.sum(g * tiles.load_dense(out, problem, rows, cols, N, K), 1)

    for start in range(0, K, BLOCK_K):
        cols = tiles.span(start, BLOCK_K)
        g = tiles.load(grad, grad_strides, problem, rows, cols, N, K)
        near = tiles.load_dense(neighbours, problem, rows, cols, N, K)
        if targets is not None:
            own = tiles.load(targets, target_strides, problem, rows, cols, N, K).to(tl.float32)
            mixture = alpha * own + (1 - alpha) * near
            flows = mixture >= MIXTURE_FLOOR
            if ready is not None:
                flows &= tl.load(ready)
            slope = tiles.load_dense(out, problem, rows, cols, N, K) / tl.maximum(mixture, MIXTURE_FLOOR)
            g = tl.where(flows, (g - expected[:, None]) * slope * (power * (1 - alpha)), 0.0)
        _store_halves(neighbours_grad, problem, rows, cols, N, (K + 15) // 16 * 16, g)
        mean += tl.sum(g * near, 1)
    tl.store(means + problem * N + rows, mean, mask=rows < N)


# The neighbours' targets are n = p V, with p = softmax(scale * f K^T). With g as their gradient, dp = g V^T, and
# p . dp = g . n, which needs no pass over the queue. So
#     df = scale * (p * (g V^T - g . n)) K
@triton.jit
def feats_grad_kernel(
    feats: tl.tensor, queue: tl.tensor, grad: tl.tensor, means: tl.tensor, log_sums: tl.tensor, parts: tl.tensor,
    scale: float,
    N: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, K: tl.constexpr, VALUES: tl.constexpr, WIDTH: tl.constexpr,
    SPAN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_Q: tl.constexpr, DEEP: tl.constexpr,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """From the gradient of the neighbours' targets to one span's part of that of `WIDE` features."""
    problem, part, rows, first, dim_block = _place(N, Q, SPAN, BLOCK_N, (D + WIDE - 1) // WIDE)
    CLUSTERS: tl.constexpr = WIDTH - VALUES
    feats, queue = feats + problem * N * (2 * VALUES), queue + problem * Q * (2 * WIDTH)
    grad += problem * N * (2 * CLUSTERS)
    held = _halves(feats, rows, 0, DEEP, N, VALUES)
    left, right = _halves(grad, rows, 0, LEFT, N, CLUSTERS), _halves(grad, rows, LEFT, RIGHT, N, CLUSTERS)
    log_sum = tl.load(log_sums + problem * N + rows, mask=rows < N, other=0.0)
    mean = tl.load(means + problem * N + rows, mask=rows < N, other=0.0)
    total = tl.zeros([BLOCK_N, WIDE], tl.float32)
    for start in range(0, SPAN, BLOCK_Q):
        slots = first + start + tl.arange(0, BLOCK_Q)
        products = _rest_of_products(feats, rows, queue, slots, DEEP, 0, VALUES, N, Q, WIDTH)
        keys = _halves(queue, slots, 0, DEEP, Q, WIDTH)
        logs = _add_products(held, keys, products) * scale - log_sum[:, None]
        pull = _rest_of_products(grad, rows, queue, slots, LEFT + RIGHT, VALUES, CLUSTERS, N, Q, WIDTH)
        pull = _add_products(left, _halves(queue, slots, VALUES, LEFT, Q, WIDTH), pull)
        pull = _add_products(right, _halves(queue, slots, VALUES + LEFT, RIGHT, Q, WIDTH), pull)
        products_grad = tl.exp(tl.where(slots[None, :] < Q, logs, -float("inf"))) * (pull - mean[:, None]) * scale
        if DEEP < D:
            keys = _halves(queue, slots, dim_block * WIDE, WIDE, Q, WIDTH)
        total = tiles.dot_halves(tiles.halves(products_grad), keys, total)
    _store_part(parts, part, rows, dim_block * WIDE, N, D, total)
