"""Class attention: one program reads one image's tokens from the store, once, and serves all its heads.

The tokens are both keys and values, so a tile stays on the chip between its two products. A row of D numbers is held as
two parts, `FIRST` and `SECOND` wide, because a width such as 768 is no power of two.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from comex_kernels.fused import tiles
from comex_kernels.fused.custom_ops import register, register_differentiable
from comex_kernels.fused.launch import architecture, block, buffer, cdiv, launch, splits
from comex_kernels.fused.tile_table import choose

_HEADS = tl.constexpr(16)
_TINY = tl.constexpr(1e-30)


@triton.jit
def _times(left: tl.tensor, tile: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + left @ tile`, for float32 within 1 of zero. Beside float16, it is split into two halves of that type."""
    if tile.dtype == tl.float16 and PRECISION != "ieee":
        high = left.to(tl.float16)
        total = tl.dot(high, tile, tl.dot((left - high.to(tl.float32)).to(tl.float16), tile, total))
    elif PRECISION == "halves":
        total = tiles.dot(left, tile, total, True)
    else:
        total = tl.dot(left, tile.to(tl.float32), total, input_precision=PRECISION)
    return total


@triton.jit
def _scaled(
    vectors: tl.tensor, strides: tl.tuple, item: int, heads: tl.tensor, first: tl.tensor, second: tl.tensor,
    H: tl.constexpr, D: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Both parts of each head's vector over its largest number, and that number."""
    left = tiles.load(vectors, strides, item, heads, first, H, D).to(tl.float32)
    right = tiles.load(vectors, strides, item, heads, second, H, D).to(tl.float32)
    reach = tl.maximum(tl.maximum(tl.max(tl.abs(left), 1), tl.max(tl.abs(right), 1)), _TINY)[:, None]
    return left / reach, right / reach, reach


@triton.jit
def _place(rows: tl.tensor, row_stride: int, images: int, H: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """This program's item and heads, its image, and that image's number of tokens, which is 0 beyond the store."""
    item, head_block = tiles.split(tl.program_id(0), tl.cdiv(H, _HEADS))
    image = tl.load(rows + item * row_stride).to(tl.int64)
    image = tl.where(image < 0, image + images, image)
    return item, tiles.span(head_block * _HEADS, _HEADS), image, tl.where((image >= 0) & (image < images), T, 0)


@triton.jit(do_not_specialize=["images"])
def _forward_kernel(
    queries: tl.tensor, query_strides: tl.tuple, tokens: tl.tensor, token_strides: tl.tuple,
    rows: tl.tensor, row_stride: int, images: int, out: tl.tensor, scores: tl.tensor, log_sums: tl.tensor,
    H: tl.constexpr, T: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    item, heads, image, count = _place(rows, row_stride, images, H, T)
    first, second = tiles.span(0, FIRST), tiles.span(FIRST, SECOND)
    q_first, q_second, reach = _scaled(queries, query_strides, item, heads, first, second, H, D)

    peak, total = tl.full([_HEADS], -float("inf"), tl.float32), tl.zeros([_HEADS], tl.float32)
    sum_first, sum_second = tl.zeros([_HEADS, FIRST], tl.float32), tl.zeros([_HEADS, SECOND], tl.float32)
    for start in range(0, T, BLOCK_T):
        places = tiles.span(start, BLOCK_T)
        x_first = tiles.load(tokens, token_strides, image, places, first, count, D)
        x_second = tiles.load(tokens, token_strides, image, places, second, count, D)
        own = _times(q_first, tl.trans(x_first), tl.zeros([_HEADS, BLOCK_T], tl.float32), PRECISION)
        own = tl.where(places[None, :] < T, reach * _times(q_second, tl.trans(x_second), own, PRECISION), -float("inf"))
        tiles.store(scores, item, heads, places, H, T, own)

        new_peak, total = tiles.extend_log_sum(peak, total, own, 1)
        weights, kept, peak = tl.exp(own - new_peak[:, None]), tl.exp(peak - new_peak)[:, None], new_peak
        sum_first = _times(weights, x_first, sum_first * kept, PRECISION)
        sum_second = _times(weights, x_second, sum_second * kept, PRECISION)

    share = tl.where(count > 0, 1 / total, float("nan"))[:, None]  # A kernel cannot raise.
    tiles.store(out, item, heads, first, H, D, sum_first * share)
    tiles.store(out, item, heads, second, H, D, sum_second * share)
    tl.store(log_sums + item * H + heads, peak + tl.log(total), mask=heads < H)


# The result is o = p X, with p = softmax(q X^T). With g as its gradient, dp = g X^T, and p . dp = g . o. So
#     dq = (p * (g X^T - g . o)) X
# which is the forward pass again, with g for q and other weights. The stored scores give p without a third product.
@triton.jit(do_not_specialize=["images"])
def _backward_kernel(
    grad: tl.tensor, grad_strides: tl.tuple, tokens: tl.tensor, token_strides: tl.tuple,
    rows: tl.tensor, row_stride: int, images: int, out: tl.tensor, scores: tl.tensor, log_sums: tl.tensor,
    queries_grad: tl.tensor, H: tl.constexpr, T: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    item, heads, image, count = _place(rows, row_stride, images, H, T)
    first, second = tiles.span(0, FIRST), tiles.span(FIRST, SECOND)
    g_first, g_second, reach = _scaled(grad, grad_strides, item, heads, first, second, H, D)
    expected = tl.sum(g_first * tiles.load_dense(out, item, heads, first, H, D), 1)
    expected += tl.sum(g_second * tiles.load_dense(out, item, heads, second, H, D), 1)
    log_sum = tl.load(log_sums + item * H + heads, mask=heads < H, other=0.0)

    largest = tl.full([_HEADS], _TINY, tl.float32)
    sum_first, sum_second = tl.zeros([_HEADS, FIRST], tl.float32), tl.zeros([_HEADS, SECOND], tl.float32)
    for start in range(0, T, BLOCK_T):
        places = tiles.span(start, BLOCK_T)
        x_first = tiles.load(tokens, token_strides, image, places, first, count, D)
        x_second = tiles.load(tokens, token_strides, image, places, second, count, D)
        pull = _times(g_first, tl.trans(x_first), tl.zeros([_HEADS, BLOCK_T], tl.float32), PRECISION)
        pull = _times(g_second, tl.trans(x_second), pull, PRECISION)
        logs = tiles.load_dense(scores, item, heads, places, H, T) - log_sum[:, None]
        weights = tl.exp(tl.where(places[None, :] < T, logs, -float("inf"))) * (pull - expected[:, None])

        new_largest = tl.maximum(largest, tl.max(tl.abs(weights), 1))  # The sums are kept in units of this.
        weights, kept, largest = weights / new_largest[:, None], (largest / new_largest)[:, None], new_largest
        sum_first = _times(weights, x_first, sum_first * kept, PRECISION)
        sum_second = _times(weights, x_second, sum_second * kept, PRECISION)

    tiles.store(queries_grad, item, heads, first, H, D, sum_first * (largest[:, None] * reach))
    tiles.store(queries_grad, item, heads, second, H, D, sum_second * (largest[:, None] * reach))


class Tiling(NamedTuple):
    block_t: int
    stages: int


def _launch(kernel: Any, vectors: Tensor, tokens: Tensor, rows: Tensor, *buffers: Tensor) -> None:
    (images, count, width), first = tokens.shape, block(cdiv(tokens.shape[2], 2), 2**16)
    # Narrow tokens leave shared memory for a longer tile, or for loading the next tile meanwhile.
    candidates = [Tiling(16, 2), Tiling(32, 2)] * (tokens[0, 0].nbytes <= 768) + [Tiling(16, 1)]
    how = choose("class_attention", (*vectors.shape[:2], count, width), candidates, tokens)
    precision = "tf32x3" if architecture(tokens) >= 80 else "ieee"
    launch(
        kernel, len(vectors) * cdiv(vectors.shape[1], _HEADS.value), vectors, vectors.stride(), tokens, tokens.stride(),
        rows, rows.stride(0), images, *buffers, vectors.shape[1], count, width,
        "halves" if tokens.dtype == torch.bfloat16 and splits(tokens) else precision,
        first, block(max(1, width - first), first), how.block_t, num_warps=8, num_stages=how.stages,
    )  # fmt: skip


def _forward_outputs(queries: Tensor, tokens: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    items = queries.shape[:2]
    return buffer(queries, *queries.shape), buffer(queries, *items, tokens.shape[1]), buffer(queries, *items)


def _forward(queries: Tensor, tokens: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result [B, H, D], the scores [B, H, T] and their log-sum-exp [B, H]."""
    outputs = _forward_outputs(queries, tokens, rows)
    _launch(_forward_kernel, queries, tokens, rows, *outputs)
    return outputs


def _backward_output(grad: Tensor, *rest: Any) -> Tensor:
    return buffer(grad, *grad.shape, dtype=rest[-1])


def _backward(
    grad: Tensor, tokens: Tensor, rows: Tensor, out: Tensor, scores: Tensor, log_sums: Tensor, dtype: torch.dtype
) -> Tensor:
    queries_grad = _backward_output(grad, dtype)
    _launch(_backward_kernel, grad, tokens, rows, out, scores, log_sums, queries_grad)
    return queries_grad


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:], *output)
    ctx.dtype = inputs[0].dtype
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor, None, None]:
    return backward(grad, *ctx.saved_tensors, ctx.dtype), None, None


forward = register_differentiable("class_attention", _forward, _forward_outputs, _save, _differentiate)
backward = register("class_attention_backward", _backward, _backward_output)


def class_attention(queries: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
    return forward(queries, tokens, rows)[0]
