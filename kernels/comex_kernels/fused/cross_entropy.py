"""Swapped cross-entropy, read straight from the two experts' logits.

`comex_kernels.swapped_cross_entropy` describes the table that they are corners of. A program takes a block of its
rows, for one head and one view, and neither the table nor the dense targets are ever stored.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from comex_kernels.fused import tiles
from comex_kernels.fused.custom_ops import register, register_differentiable
from comex_kernels.fused.launch import block, buffer, cdiv, launch
from comex_kernels.fused.tuning import run_fastest


@triton.jit
def _inside(rows: tl.tensor, cols: tl.tensor, shape: tl.tuple) -> tl.tensor:
    return ((rows >= 0) & (rows < shape[0]))[:, None] & ((cols >= 0) & (cols < shape[1]))[None, :]


@triton.jit
def _load_corner(
    tensor: tl.tensor, strides: tl.tuple, shape: tl.tuple, head: int, view: int, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """A tile of one head's and view's matrix, with zeros on all sides of it."""
    pointers = tensor + head * strides[0] + view * strides[1] + rows[:, None] * strides[2] + cols[None, :] * strides[3]
    return tl.load(pointers, mask=_inside(rows, cols, shape), other=0.0).to(tl.float32)


@triton.jit
def _store_corner(
    tensor: tl.tensor, shape: tl.tuple, index: int, rows: tl.tensor, cols: tl.tensor, tile: tl.tensor
) -> None:
    pointers = tensor + (index * shape[0] + rows[:, None]) * shape[1] + cols[None, :]
    tl.store(pointers, tile, mask=_inside(rows, cols, shape))


@triton.jit
def _logits(
    base: tl.tensor, base_strides: tl.tuple, base_shape: tl.tuple,
    novel: tl.tensor, novel_strides: tl.tuple, novel_shape: tl.tuple,
    head: int, view: int, rows: tl.tensor, cols: tl.tensor, N: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    novel_rows, novel_cols = rows - (N - novel_shape[0]), cols - (W - novel_shape[1])
    top_left = _load_corner(base, base_strides, base_shape, head, view, rows, cols)
    return top_left + _load_corner(novel, novel_strides, novel_shape, head, view, novel_rows, novel_cols)


@triton.jit
def _other_targets(
    label: tl.tensor, targets: tl.tensor, strides: tl.tuple, shape: tl.tuple, head: int, view: int,
    rows: tl.tensor, cols: tl.tensor, N: tl.constexpr, W: tl.constexpr, T: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of the dense targets, summed over the views other than `view`."""
    total = tl.zeros([rows.shape[0], cols.shape[0]], tl.float32)
    for other in range(T):
        soft = _load_corner(targets, strides, shape, head, other, rows - (N - shape[0]), cols - (W - shape[1]))
        total += tl.where(other != view, tl.where(cols[None, :] == label[:, None], 1.0, soft), 0.0)
    return total


@triton.jit
def _forward_kernel(
    base: tl.tensor, base_strides: tl.tuple, base_shape: tl.tuple,
    novel: tl.tensor, novel_strides: tl.tuple, novel_shape: tl.tuple,
    targets: tl.tensor, target_strides: tl.tuple, target_shape: tl.tuple, labels: tl.tensor, label_stride: int,
    losses: tl.tensor, log_sums: tl.tensor, masses: tl.tensor, scale: float, pair_weight: float,
    V: tl.constexpr, T: tl.constexpr, N: tl.constexpr, W: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    table, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    head, view = table // V, table % V
    rows = tiles.span(row_block * BLOCK_N, BLOCK_N)
    is_base = rows < N - target_shape[0]
    label = tl.load(labels + rows * label_stride, mask=is_base, other=-1)

    peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_N], tl.float32)
    mass = tl.zeros([BLOCK_N], tl.float32)
    matched = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, W, BLOCK_W):
        cols = tiles.span(start, BLOCK_W)
        logits = scale * _logits(
            base, base_strides, base_shape, novel, novel_strides, novel_shape, head, view, rows, cols, N, W
        )
        wanted = _other_targets(label, targets, target_strides, target_shape, head, view, rows, cols, N, W, T)
        peak, total = tiles.extend_log_sum(peak, total, tl.where(cols[None, :] < W, logits, -float("inf")), 1)
        mass += tl.sum(wanted, 1)
        matched += tl.sum(wanted * tl.where(wanted == 0, 0.0, logits), 1)  # 0 times a masked logit would be NaN.

    log_sum = peak + tl.log(total)
    # A kernel cannot raise, so a label that is no base class shows as a loss of NaN.
    bad_label = is_base & ((label < 0) | (label >= W - target_shape[1]))
    loss = tl.where(bad_label, float("nan"), (mass * log_sum - matched) * pair_weight)
    tl.store(losses + table * N + rows, loss, mask=rows < N)
    tl.store(log_sums + table * N + rows, log_sum, mask=rows < N)
    tl.store(masses + table * N + rows, mass, mask=rows < N)


# A row's loss in view v is c (m_v lse(z_v) - w_v . z_v), where z = scale * logits, c is the pair's weight, w_v is the
# sum of the other views' targets, and m_v is the sum of w_v. With g_v as that loss's gradient,
#     d logits_v  = g_v c scale (m_v softmax(z_v) - w_v)
#     d targets_u = the sum, over the views v other than u, of g_v c (lse(z_v) - z_v)
@triton.jit
def _backward_kernel(
    base: tl.tensor, base_strides: tl.tuple, base_shape: tl.tuple,
    novel: tl.tensor, novel_strides: tl.tuple, novel_shape: tl.tuple,
    targets: tl.tensor, target_strides: tl.tuple, target_shape: tl.tuple, labels: tl.tensor, label_stride: int,
    grad: tl.tensor, grad_strides: tl.tuple, log_sums: tl.tensor, masses: tl.tensor,
    base_grads: tl.tensor, novel_grad: tl.tensor, targets_grad: tl.tensor, scale: float, pair_weight: float,
    V: tl.constexpr, T: tl.constexpr, N: tl.constexpr, W: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    """Gradients of this view's logits and of this view's targets. The base logits get one for each head."""
    table, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    head, view = table // V, table % V
    rows = tiles.span(row_block * BLOCK_N, BLOCK_N)
    label = tl.load(labels + rows * label_stride, mask=rows < N - target_shape[0], other=-1)
    row_grads = grad + head * grad_strides[0] + rows * grad_strides[2]
    g = tl.load(row_grads + view * grad_strides[1], mask=rows < N, other=0.0) * (pair_weight * scale)
    log_sum = tl.load(log_sums + table * N + rows, mask=rows < N, other=0.0)
    mass = tl.load(masses + table * N + rows, mask=rows < N, other=0.0)

    for start in range(0, W, BLOCK_W):
        cols = tiles.span(start, BLOCK_W)
        logits = scale * _logits(
            base, base_strides, base_shape, novel, novel_strides, novel_shape, head, view, rows, cols, N, W
        )
        wanted = _other_targets(label, targets, target_strides, target_shape, head, view, rows, cols, N, W, T)
        probabilities = tl.exp(tl.where(cols[None, :] < W, logits - log_sum[:, None], -float("inf")))
        tile = g[:, None] * (mass[:, None] * probabilities - wanted)
        _store_corner(base_grads, base_shape, table, rows, cols, tile)
        _store_corner(novel_grad, novel_shape, table, rows - (N - novel_shape[0]), cols - (W - novel_shape[1]), tile)

        if (view < T) & (start + BLOCK_W > W - target_shape[1]):
            surprise = tl.zeros([BLOCK_N, BLOCK_W], tl.float32)
            for other in range(V):
                predicts = (rows < N) & (other != view)
                other_g = tl.load(row_grads + other * grad_strides[1], mask=predicts, other=0.0) * pair_weight
                other_log_sum = tl.load(log_sums + (head * V + other) * N + rows, mask=predicts, other=0.0)
                other_logits = scale * _logits(
                    base, base_strides, base_shape, novel, novel_strides, novel_shape, head, other, rows, cols, N, W
                )
                cost = tl.where(other_logits == -float("inf"), 0.0, other_log_sum[:, None] - other_logits)
                surprise += other_g[:, None] * cost
            target_rows, target_cols = rows - (N - target_shape[0]), cols - (W - target_shape[1])
            _store_corner(targets_grad, target_shape, head * T + view, target_rows, target_cols, surprise)


class Candidate(NamedTuple):
    programs: int
    block_n: int
    block_w: int
    warps: int


@cache
def candidates(tables: int, rows: int, width: int) -> tuple[Candidate, ...]:
    """The first two take a row of up to 1,024 classes in one tile, and the last takes many rows in narrow tiles."""
    found = []
    for most_rows, most_cells, widest, warps in (8, 1024, 1024, 4), (4, 2048, 1024, 8), (16, 1024, 64, 8):
        block_w = block(width, widest)
        block_n = block(rows, min(most_rows, most_cells // block_w), least=1)
        found.append(Candidate(tables * cdiv(rows, block_n), block_n, block_w, warps))
    return tuple(found)


def _launch(
    kernel: Any, how: Candidate, base: Tensor, novel: Tensor, labels: Tensor, targets: Tensor,
    num_base_classes: int, temperature: float, *buffers: Any,
) -> None:  # fmt: skip
    _, target_views, novel_rows, clusters = targets.shape
    views = base.shape[0]
    launch(
        kernel, how.programs,
        base, (0, *base.stride()), tuple(base.shape[1:]), novel, novel.stride(), tuple(novel.shape[2:]),
        targets, targets.stride(), (novel_rows, clusters), labels, labels.stride(0), *buffers,
        1 / temperature, views / (target_views * (views - 1)), views, target_views,
        labels.shape[0] + novel_rows, num_base_classes + clusters, how.block_n, how.block_w, num_warps=how.warps,
    )  # fmt: skip


_launch_forward, _launch_backward = partial(_launch, _forward_kernel), partial(_launch, _backward_kernel)


def _candidates_for(log_sums: Tensor, width: int) -> tuple[Candidate, ...]:
    heads, views, rows = log_sums.shape
    return candidates(heads * views, rows, width)


def _forward_outputs(
    base: Tensor, novel: Tensor, labels: Tensor, targets: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    shape = *novel.shape[:2], labels.shape[0] + targets.shape[2]
    return buffer(base, *shape), buffer(base, *shape), buffer(base, *shape)


def _forward(
    base: Tensor, novel: Tensor, labels: Tensor, targets: Tensor, num_base_classes: int, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, log-sum-exp and summed target, all [H, V, N]."""
    outputs = _forward_outputs(base, novel, labels, targets)
    choices = _candidates_for(outputs[1], num_base_classes + targets.shape[-1])
    run_fastest(_launch_forward, choices, base, novel, labels, targets, num_base_classes, temperature, *outputs)
    return outputs


def _backward_outputs(
    grad: Tensor, base: Tensor, novel: Tensor, labels: Tensor, targets: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        buffer(grad, novel.shape[0], *base.shape),
        buffer(grad, *novel.shape, dtype=novel.dtype),
        buffer(grad, *targets.shape, dtype=targets.dtype),
    )


def _backward(
    grad: Tensor, base: Tensor, novel: Tensor, labels: Tensor, targets: Tensor, log_sums: Tensor, masses: Tensor,
    num_base_classes: int, temperature: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    outputs = _backward_outputs(grad, base, novel, labels, targets)
    buffers = grad, grad.stride(), log_sums, masses, *outputs
    choices = _candidates_for(log_sums, num_base_classes + targets.shape[-1])
    run_fastest(_launch_backward, choices, base, novel, labels, targets, num_base_classes, temperature, *buffers)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.settings = inputs[4:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    base_grads, novel_grad, targets_grad = backward(grad, *ctx.saved_tensors, *ctx.settings)
    return base_grads.sum(0), novel_grad, None, targets_grad, None, None


forward = register_differentiable("swapped_cross_entropy", _forward, _forward_outputs, _save, _differentiate)
backward = register("swapped_cross_entropy_backward", _backward, _backward_outputs)


def swapped_cross_entropy(*args: Any) -> Tensor:
    return forward(*args)[0]
