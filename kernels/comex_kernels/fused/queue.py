"""Queue aggregation: attention over the queue with an online softmax, then mixing and sharpening.

The [N, Q] similarities are never stored. The backward pass computes them again from each row's log-sum-exp.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from comex_kernels import plain
from comex_kernels.fused import tiles
from comex_kernels.fused.launch import block, buffer, dot_precision, launch, matrices

MIXTURE_FLOOR = tl.constexpr(plain.MIXTURE_FLOOR)
# The paper's step has about a thousand rows to a launch, so only the smallest row block fills a GPU.
BLOCK_N = 16


@triton.jit
def _similarities(
    feats: tl.tensor, feat_strides: tl.tuple, keys: tl.tensor, key_strides: tl.tuple, problem: int,
    rows: tl.tensor, slots: tl.tensor, scale: float, N: tl.constexpr, Q: tl.constexpr, D: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of `feats @ keys.mT * scale`, with -inf past the end of the queue."""
    products = tl.zeros([rows.shape[0], slots.shape[0]], tl.float32)
    for start in range(0, D, BLOCK_D):
        dims = tiles.span(start, BLOCK_D)
        x = tiles.load(feats, feat_strides, problem, rows, dims, N, D)
        key = tiles.load(keys, key_strides, problem, slots, dims, Q, D)
        products = tiles.dot(x, tl.trans(key), products, PRECISION)
    return tl.where(slots[None, :] < Q, products * scale, -float("inf"))


@triton.jit
def _log_sharpened(
    own: tl.tensor, neighbours: tl.tensor, cols: tl.tensor, alpha: float, power: float, K: tl.constexpr
) -> tl.tensor:
    mixture = tl.maximum(alpha * own + (1 - alpha) * neighbours, MIXTURE_FLOOR, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(cols[None, :] < K, tl.log(mixture) * power, -float("inf"))


@triton.jit
def _forward_kernel(
    feats: tl.tensor, feat_strides: tl.tuple, keys: tl.tensor, key_strides: tl.tuple,
    values: tl.tensor, value_strides: tl.tuple, targets: tl.tensor, target_strides: tl.tuple, ready: tl.tensor,
    out: tl.tensor, neighbours: tl.tensor, log_sums: tl.tensor, scale: float, alpha: float, power: float,
    N: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    problem, row_block = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N))
    rows = tiles.span(row_block * BLOCK_N, BLOCK_N)
    sharp_peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
    sharp_total = tl.zeros([BLOCK_N], tl.float32)

    for col_start in range(0, K, BLOCK_K):
        cols = tiles.span(col_start, BLOCK_K)
        peak = tl.full([BLOCK_N], -float("inf"), tl.float32)
        total = tl.zeros([BLOCK_N], tl.float32)
        mean = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
        for start in range(0, Q, BLOCK_Q):
            slots = tiles.span(start, BLOCK_Q)
            similarities = _similarities(
                feats, feat_strides, keys, key_strides, problem, rows, slots, scale, N, Q, D, PRECISION, BLOCK_D
            )
            new_peak = tl.maximum(peak, tl.max(similarities, 1))
            weights, decay = tl.exp(similarities - new_peak[:, None]), tl.exp(peak - new_peak)
            value = tiles.load(values, value_strides, problem, slots, cols, Q, K)
            mean = tiles.dot(weights, value, mean * decay[:, None], PRECISION)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
        mean /= total[:, None]
        tl.store(log_sums + problem * N + rows, peak + tl.log(total), mask=rows < N)
        tiles.store(neighbours, problem, rows, cols, N, K, mean)
        if targets is None:
            tiles.store(out, problem, rows, cols, N, K, mean)
        else:
            own = tiles.load(targets, target_strides, problem, rows, cols, N, K).to(tl.float32)
            logs = _log_sharpened(own, mean, cols, alpha, power, K)
            sharp_peak, sharp_total = tiles.extend_log_sum(sharp_peak, sharp_total, logs, 1)

    if targets is not None:
        tl.debug_barrier()  # Below, a thread reads neighbours that another thread of this program wrote.
        for col_start in range(0, K, BLOCK_K):
            cols = tiles.span(col_start, BLOCK_K)
            own = tiles.load(targets, target_strides, problem, rows, cols, N, K).to(tl.float32)
            logs = _log_sharpened(own, tiles.load_dense(neighbours, problem, rows, cols, N, K), cols, alpha, power, K)
            sharpened = tl.exp(logs - sharp_peak[:, None]) / sharp_total[:, None]
            if ready is not None:
                sharpened = tl.where(tl.load(ready), sharpened, own)
            tiles.store(out, problem, rows, cols, N, K, sharpened)


@triton.jit
def _unsharpen_kernel(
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


@triton.jit
def _feats_grad_kernel(
    grad: tl.tensor, grad_strides: tl.tuple, feats: tl.tensor, feat_strides: tl.tuple,
    keys: tl.tensor, key_strides: tl.tuple, values: tl.tensor, value_strides: tl.tuple,
    neighbours: tl.tensor, log_sums: tl.tensor, feats_grad: tl.tensor, scale: float,
    N: tl.constexpr, Q: tl.constexpr, D: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:  # fmt: skip
    """From the gradient of the neighbours' targets to that of the features."""
    problem, tile = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N) * tl.cdiv(D, BLOCK_OUT))
    rows = tiles.span(tile // tl.cdiv(D, BLOCK_OUT) * BLOCK_N, BLOCK_N)
    dims = tiles.span(tile % tl.cdiv(D, BLOCK_OUT) * BLOCK_OUT, BLOCK_OUT)
    log_sum = tl.load(log_sums + problem * N + rows, mask=rows < N, other=0.0)

    expected = tl.zeros([BLOCK_N], tl.float32)
    for col_start in range(0, K, BLOCK_K):
        cols = tiles.span(col_start, BLOCK_K)
        g = tiles.load(grad, grad_strides, problem, rows, cols, N, K)
        expected += tl.sum(g * tiles.load_dense(neighbours, problem, rows, cols, N, K), 1)

    total = tl.zeros([BLOCK_N, BLOCK_OUT], tl.float32)
    for start in range(0, Q, BLOCK_Q):
        slots = tiles.span(start, BLOCK_Q)
        weights_grad = tl.zeros([BLOCK_N, BLOCK_Q], tl.float32)
        for col_start in range(0, K, BLOCK_K):
            cols = tiles.span(col_start, BLOCK_K)
            g = tiles.load(grad, grad_strides, problem, rows, cols, N, K)
            value = tiles.load(values, value_strides, problem, slots, cols, Q, K)
            weights_grad = tiles.dot(g, tl.trans(value), weights_grad, PRECISION)
        similarities = _similarities(
            feats, feat_strides, keys, key_strides, problem, rows, slots, scale, N, Q, D, PRECISION, BLOCK_D
        )
        similarities_grad = tl.exp(similarities - log_sum[:, None]) * (weights_grad - expected[:, None])
        key = tiles.load(keys, key_strides, problem, slots, dims, Q, D)
        total = tiles.dot(similarities_grad, key, total, PRECISION)
    tiles.store(feats_grad, problem, rows, dims, N, D, total * scale)


def _forward_outputs(
    feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    rows, k = feats.shape[:-1], queue_targets.shape[-1]
    return buffer(feats, *rows, k), buffer(feats, *rows, k), buffer(feats, *rows)


@torch.library.custom_op("comex::queue_aggregate", mutates_args=())
def forward(
    feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, targets: Tensor | None, ready: Tensor | None,
    temperature: float, alpha: float, sharp: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The result and the neighbours' targets [..., N, K], and the similarities' log-sum-exp [..., N]."""
    out, neighbours, log_sums = _forward_outputs(feats, queue_feats, queue_targets)
    (n, d), (q, k) = feats.shape[-2:], queue_targets.shape[-2:]
    own = (None, (0, 0, 0)) if targets is None else matrices(targets)
    block_k = block(k, 256)
    launch(
        _forward_kernel, log_sums.numel() // n * triton.cdiv(n, BLOCK_N),
        *matrices(feats), *matrices(queue_feats), *matrices(queue_targets), *own, ready, out, neighbours, log_sums,
        1 / temperature, alpha, 1 / sharp, n, q, d, k, dot_precision(feats),
        BLOCK_N, BLOCK_Q=block(q, min(64, 8192 // block_k)), BLOCK_D=block(d, 64), BLOCK_K=block_k,
        num_warps=8, num_stages=2,
    )  # fmt: skip
    return out, neighbours, log_sums


def _backward_output(grad: Tensor, feats: Tensor, *_: Any) -> Tensor:
    return buffer(feats, *feats.shape, dtype=feats.dtype)


@torch.library.custom_op("comex::queue_aggregate_backward", mutates_args=())
def backward(
    grad: Tensor, feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, targets: Tensor | None,
    ready: Tensor | None, out: Tensor, neighbours: Tensor, log_sums: Tensor,
    temperature: float, alpha: float, sharp: float,
) -> Tensor:  # fmt: skip
    feats_grad = _backward_output(grad, feats)
    (n, d), (q, k) = feats.shape[-2:], queue_targets.shape[-2:]
    row_blocks = log_sums.numel() // n * triton.cdiv(n, BLOCK_N)
    if targets is not None:
        neighbours_grad = buffer(out, *out.shape)
        launch(
            _unsharpen_kernel, row_blocks, *matrices(grad), *matrices(targets), ready, out, neighbours,
            neighbours_grad, alpha, 1 / sharp, n, k, BLOCK_N, BLOCK_K=block(k, 128), num_warps=4,
        )  # fmt: skip
        grad = neighbours_grad
    block_out = block(d, 128)
    launch(
        _feats_grad_kernel, row_blocks * triton.cdiv(d, block_out),
        *matrices(grad), *matrices(feats), *matrices(queue_feats), *matrices(queue_targets),
        neighbours, log_sums, feats_grad, 1 / temperature, n, q, d, k, dot_precision(feats),
        BLOCK_N, BLOCK_Q=block(q, 64), BLOCK_D=block(d, 32), BLOCK_K=block(k, 32), BLOCK_OUT=block_out,
        num_warps=8, num_stages=2,
    )  # fmt: skip
    return feats_grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    return backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 7


forward.register_fake(_forward_outputs)
backward.register_fake(_backward_output)
forward.register_autograd(_differentiate, setup_context=_save)


def queue_aggregate(*args: Any) -> Tensor:
    return forward(*args)[0]
