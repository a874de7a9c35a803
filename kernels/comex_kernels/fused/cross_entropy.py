"""Swapped cross-entropy, read straight from the two experts' logits.

`comex_kernels.swapped_cross_entropy` describes the table that they are corners of. A program takes a block of its
rows, for one head and one view, and neither the table nor the dense targets are ever stored.

A *corner* is a tensor's top, left, height and width in the table, and then its four strides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from comex_kernels.fused import tiles
from comex_kernels.fused.custom_ops import register, register_differentiable
from comex_kernels.fused.launch import block, buffer, cdiv, launch
from comex_kernels.fused.tile_table import choose


@triton.jit
def _within(corner: tl.tuple, rows: tl.tensor, cols: tl.tensor) -> tl.tuple:
    """The table's rows and columns as a corner's own, and which cells lie inside it."""
    rows, cols = rows[:, None] - corner[0], cols[None, :] - corner[1]
    return rows, cols, (rows >= 0) & (rows < corner[2]) & (cols >= 0) & (cols < corner[3])


@triton.jit
def _load(tensor: tl.tensor, corner: tl.tuple, head: int, view: int, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """A tile of one head's and view's matrix, with zeros on all sides of it."""
    rows, cols, inside = _within(corner, rows, cols)
    pointers = tensor + head * corner[4] + view * corner[5] + rows * corner[6] + cols * corner[7]
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _store(tensor: tl.tensor, corner: tl.tuple, index: int, rows: tl.tensor, cols: tl.tensor, tile: tl.tensor) -> None:
    rows, cols, inside = _within(corner, rows, cols)
    tl.store(tensor + (index * corner[2] + rows) * corner[3] + cols, tile, mask=inside)


@triton.jit
def _logits(
    novel: tl.tensor, novel_corner: tl.tuple, base: tl.tensor, base_corner: tl.tuple, head: int, view: int,
    rows: tl.tensor, cols: tl.tensor,
) -> tl.tensor:  # fmt: skip
    tile = _load(novel, novel_corner, head, view, rows, cols)
    if base is not None:
        tile += _load(base, base_corner, head, view, rows, cols)
    return tile


@triton.jit
def _place(
    labels: tl.tensor, stride: int, base_rows: int, V: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """This program's table, that table's head and view, its rows, and their labels, which are -1 in a novel row."""
    table, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    rows, label = tiles.span(row_block * BLOCK_N, BLOCK_N), tl.full([BLOCK_N], -1, tl.int32)
    if labels is not None:
        label = tl.load(labels + rows * stride, mask=rows < base_rows, other=-1)
    return table, table // V, table % V, rows, label


@triton.jit
def _wanted(
    label: tl.tensor, targets: tl.tensor, corner: tl.tuple, head: int, view: int, rows: tl.tensor, cols: tl.tensor,
    W: tl.constexpr, T: tl.constexpr, SWAPS: tl.constexpr, SMOOTHING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of the dense targets, summed over those that `view` predicts."""
    total = tl.zeros([rows.shape[0], cols.shape[0]], tl.float32)
    for other in range(T):
        soft = _load(targets, corner, head, other, rows, cols)
        own = tl.where(cols[None, :] == label[:, None], 1.0, soft)
        if SMOOTHING > 0:
            is_base, is_known = (rows < corner[0])[:, None], (cols < corner[1])[None, :]
            share = SMOOTHING / tl.where(is_known, corner[1], corner[3])
            own = own * (1 - SMOOTHING) + tl.where((is_base == is_known) & (cols < W)[None, :], share, 0.0)
        total += tl.where(other != view, own, 0.0) if SWAPS else own
    return total


@triton.jit
def _forward_kernel(
    novel: tl.tensor, novel_corner: tl.tuple, base: tl.tensor, base_corner: tl.tuple,
    targets: tl.tensor, corner: tl.tuple, labels: tl.tensor, label_stride: int,
    losses: tl.tensor, log_sums: tl.tensor, masses: tl.tensor, scale: float, pair_weight: float,
    V: tl.constexpr, T: tl.constexpr, N: tl.constexpr, W: tl.constexpr, SWAPS: tl.constexpr, SMOOTHING: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    table, head, view, rows, label = _place(labels, label_stride, corner[0], V, N, BLOCK_N)

    peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_N], tl.float32)
    mass, matched = total, total
    for start in range(0, W, BLOCK_W):
        cols = tiles.span(start, BLOCK_W)
        logits = scale * _logits(novel, novel_corner, base, base_corner, head, view, rows, cols)
        wanted = _wanted(label, targets, corner, head, view, rows, cols, W, T, SWAPS, SMOOTHING)
        peak, total = tiles.extend_log_sum(peak, total, tl.where(cols[None, :] < W, logits, -float("inf")))
        mass += tl.sum(wanted, 1)
        matched += tl.sum(wanted * tl.where(wanted == 0, 0.0, logits), 1)  # 0 times a masked logit would be NaN.

    log_sum = peak + tl.log(total)
    # A kernel cannot raise, so a label that is no base class shows as a loss of NaN.
    bad_label = (rows < corner[0]) & ((label < 0) | (label >= corner[1]))
    loss = tl.where(bad_label, float("nan"), (mass * log_sum - matched) * pair_weight)
    tl.store(losses + table * N + rows, loss, mask=rows < N)
    tl.store(log_sums + table * N + rows, log_sum, mask=rows < N)
    tl.store(masses + table * N + rows, mass, mask=rows < N)


# A row's loss in view v is c (m_v lse(z_v) - w_v . z_v), where z = scale * logits, c is the pair's weight, w_v is the
# sum of the other views' targets, and m_v is the sum of w_v. With g_v as that loss's gradient,
#     d logits_v  = g_v c scale (m_v softmax(z_v) - w_v)
#     d targets_u = the sum, over the views v other than u, of g_v c (lse(z_v) - z_v) (1 - smoothing)
@triton.jit
def _backward_kernel(
    novel: tl.tensor, novel_corner: tl.tuple, base: tl.tensor, base_corner: tl.tuple,
    targets: tl.tensor, corner: tl.tuple, labels: tl.tensor, label_stride: int,
    grad: tl.tensor, grad_strides: tl.tuple, log_sums: tl.tensor, masses: tl.tensor,
    base_grads: tl.tensor, novel_grad: tl.tensor, targets_grad: tl.tensor, scale: float, pair_weight: float,
    V: tl.constexpr, T: tl.constexpr, N: tl.constexpr, W: tl.constexpr, SWAPS: tl.constexpr, SMOOTHING: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    """Gradients of this view's logits and of this view's targets. The base logits get one for each head."""
    table, head, view, rows, label = _place(labels, label_stride, corner[0], V, N, BLOCK_N)
    row_grads = grad + head * grad_strides[0] + rows * grad_strides[2]
    g = tl.load(row_grads + view * grad_strides[1], mask=rows < N, other=0.0) * (pair_weight * scale)
    log_sum = tl.load(log_sums + table * N + rows, mask=rows < N, other=0.0)
    mass = tl.load(masses + table * N + rows, mask=rows < N, other=0.0)

    for start in range(0, W, BLOCK_W):
        cols = tiles.span(start, BLOCK_W)
        logits = scale * _logits(novel, novel_corner, base, base_corner, head, view, rows, cols)
        wanted = _wanted(label, targets, corner, head, view, rows, cols, W, T, SWAPS, SMOOTHING)
        probabilities = tl.exp(tl.where(cols[None, :] < W, logits - log_sum[:, None], -float("inf")))
        tile = g[:, None] * (mass[:, None] * probabilities - wanted)
        if base is not None:
            _store(base_grads, base_corner, table, rows, cols, tile)
        _store(novel_grad, novel_corner, table, rows, cols, tile)

        if SWAPS and (view < T) & (start + BLOCK_W > corner[1]):
            surprise = tl.zeros([BLOCK_N, BLOCK_W], tl.float32)
            for other in range(V):
                predicts = (rows < N) & (other != view)
                other_g = tl.load(row_grads + other * grad_strides[1], mask=predicts, other=0.0) * pair_weight
                other_log_sum = tl.load(log_sums + (head * V + other) * N + rows, mask=predicts, other=0.0)
                other_logits = scale * _logits(novel, novel_corner, base, base_corner, head, other, rows, cols)
                cost = tl.where(other_logits == -float("inf"), 0.0, other_log_sum[:, None] - other_logits)
                surprise += other_g[:, None] * cost * (1 - SMOOTHING)
            _store(targets_grad, corner, head * T + view, rows, cols, surprise)


class Tiling(NamedTuple):
    most_rows: int
    most_cells: int
    widest: int
    warps: int


# The first two take a row of up to 1,024 classes in one tile, and the last takes many rows in narrow tiles.
_CANDIDATES = Tiling(8, 1024, 1024, 4), Tiling(4, 2048, 1024, 8), Tiling(16, 1024, 64, 8)


def _launch(
    kernel: Any, novel: Tensor, base: Tensor | None, labels: Tensor | None, targets: Tensor, num_base_classes: int,
    temperature: float, smoothing: float, *buffers: Any,
) -> None:  # fmt: skip
    (heads, views, rows), swaps = _losses_shape(novel, labels, targets), targets.ndim == 4
    targets = targets if swaps else targets.expand(heads, 1, -1, -1)
    target_views, width = targets.shape[1], num_base_classes + targets.shape[3]
    how = choose("swapped_cross_entropy", (heads * views, rows, width), _CANDIDATES, novel)
    block_w = block(width, how.widest)
    block_n = block(rows, min(how.most_rows, how.most_cells // block_w), least=1)

    def at_the_end(own: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        return own, (rows - own.shape[2], width - own.shape[3], *own.shape[2:], *own.stride())

    base_corner = (0,) if base is None else (0, 0, *base.shape[1:], 0, *base.stride())
    launch(
        kernel, heads * views * cdiv(rows, block_n), *at_the_end(novel), base, base_corner, *at_the_end(targets),
        labels, 0 if labels is None else labels.stride(0), *buffers, 1 / temperature,
        views / (target_views * (views - 1)) if swaps else 1.0, views, target_views, rows, width, swaps, smoothing,
        block_n, block_w, num_warps=how.warps,
    )  # fmt: skip


def _losses_shape(novel: Tensor, labels: Tensor | None, targets: Tensor) -> tuple[int, int, int]:
    return novel.shape[0], novel.shape[1], targets.shape[-2] + (0 if labels is None else labels.shape[0])


def _forward_outputs(
    novel: Tensor, base: Tensor | None, labels: Tensor | None, targets: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    shape = _losses_shape(novel, labels, targets)
    return buffer(novel, *shape), buffer(novel, *shape), buffer(novel, *shape)


def _forward(
    novel: Tensor, base: Tensor | None, labels: Tensor | None, targets: Tensor, num_base_classes: int,
    temperature: float, smoothing: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Each row's loss, log-sum-exp and summed target, all [H, V, N]."""
    outputs = _forward_outputs(novel, base, labels, targets)
    _launch(_forward_kernel, novel, base, labels, targets, num_base_classes, temperature, smoothing, *outputs)
    return outputs


def _backward_outputs(
    grad: Tensor, novel: Tensor, base: Tensor | None, labels: Tensor | None, targets: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Those that nothing needs are empty."""
    return (
        buffer(grad, 0) if base is None else buffer(grad, novel.shape[0], *base.shape),
        buffer(grad, *novel.shape, dtype=novel.dtype),
        buffer(grad, *targets.shape, dtype=targets.dtype) if targets.ndim == 4 else buffer(grad, 0),
    )


def _backward(
    grad: Tensor, novel: Tensor, base: Tensor | None, labels: Tensor | None, targets: Tensor, num_base_classes: int,
    temperature: float, smoothing: float, log_sums: Tensor, masses: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    outputs = _backward_outputs(grad, novel, base, labels, targets)
    buffers = grad, grad.stride(), log_sums, masses, *(own if own.numel() else None for own in outputs)
    _launch(_backward_kernel, novel, base, labels, targets, num_base_classes, temperature, smoothing, *buffers)
    return outputs


def _gradients(*args: Any) -> tuple[Tensor | None, ...]:
    base_grads, novel_grad, targets_grad = backward(*args)
    base_grad = None if base_grads.ndim == 1 else base_grads[0] if len(base_grads) == 1 else base_grads.sum(0)
    return novel_grad, base_grad, None, targets_grad if targets_grad.ndim == 4 else None


backward = register("swapped_cross_entropy_backward", _backward, _backward_outputs)
forward = register_differentiable("swapped_cross_entropy", _forward, _forward_outputs, _gradients, first_kept=1)


def swapped_cross_entropy(*args: Any) -> Tensor:
    return forward(*args)[0]
