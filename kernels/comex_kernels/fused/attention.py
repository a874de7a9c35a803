"""Class attention: one program reads one image's tokens from the store, once, and serves all its heads.

The tokens are both keys and values, so a tile stays on the chip between its two products. A row of D numbers is held as
two parts, `FIRST` and `SECOND` wide, because a width such as 768 is no power of two.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from comex_kernels.fused import tiles
from comex_kernels.fused.custom_ops import register, register_differentiable
from comex_kernels.fused.launch import buffer, cdiv, launch, two_blocks

_HEADS = _TOKENS = tl.constexpr(16)
_TINY = tl.constexpr(1e-30)


@triton.jit
def _times(left: tl.tensor, tile: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ tile`, for float32 within 1 of zero. Beside float16, it is split into two halves of that type."""
    if tile.dtype == tl.bfloat16 or not tiles.multiplies_halves():
        total = tiles.dot(left, tile, total)
    elif tile.dtype == tl.float16:
        high = left.to(tl.float16)
        total = tl.dot(high, tile, tl.dot((left - high.to(tl.float32)).to(tl.float16), tile, total))
    else:
        total = tl.dot(left, tile, total, input_precision="tf32x3")
    return total


@triton.jit
def _scaled(
    vectors: tl.tensor,
    strides: tl.tuple,
    item: int,
    heads: tl.tensor,
    parts: tl.tuple,
    H: tl.constexpr,
    D: tl.constexpr,
) -> tl.tuple:
    """Both parts of each head's vector over its largest number, and that number."""
    both = [tiles.load(vectors, strides, item, heads, dims, H, D).to(tl.float32) for dims in parts]
    reach = tl.maximum(tl.maximum(tl.max(tl.abs(both[0]), 1), tl.max(tl.abs(both[1]), 1)), _TINY)[:, None]
    return [own / reach for own in both], reach


@triton.jit
def _products(vectors: tl.tuple, x: tl.tuple) -> tl.tensor:
    total = _times(vectors[0], tl.trans(x[0]), tl.zeros([_HEADS, _TOKENS], tl.float32))
    return _times(vectors[1], tl.trans(x[1]), total)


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
    H: tl.constexpr, T: tl.constexpr, D: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr,
) -> None:  # fmt: skip
    item, heads, image, count = _place(rows, row_stride, images, H, T)
    parts = tiles.span(0, FIRST), tiles.span(FIRST, SECOND)
    q, reach = _scaled(queries, query_strides, item, heads, parts, H, D)

    peak, total = tl.full([_HEADS], -float("inf"), tl.float32), tl.zeros([_HEADS], tl.float32)
    sums = [tl.zeros([_HEADS, dims.shape[0]], tl.float32) for dims in parts]
    for start in range(0, T, _TOKENS):
        places = tiles.span(start, _TOKENS)
        x = [tiles.load(tokens, token_strides, image, places, dims, count, D) for dims in parts]
        own = tl.where(places[None, :] < T, reach * _products(q, x), -float("inf"))
        tiles.store(scores, item, heads, places, H, T, own)

        new_peak, total = tiles.extend_log_sum(peak, total, own)
        weights, kept, peak = tl.exp(own - new_peak[:, None]), tl.exp(peak - new_peak)[:, None], new_peak
        sums = [_times(weights, x[part], sums[part] * kept) for part in (0, 1)]

    share = tl.where(count > 0, 1 / total, float("nan"))[:, None]  # A kernel cannot raise.
    tiles.store(out, item, heads, parts[0], H, D, sums[0] * share)
    tiles.store(out, item, heads, parts[1], H, D, sums[1] * share)
    tl.store(log_sums + item * H + heads, peak + tl.log(total), mask=heads < H)


# The result is o = p X, with p = softmax(q X^T). With g as its gradient, dp = g X^T, and p . dp = g . o. So
#     dq = (p * (g X^T - g . o)) X
# which is the forward pass again, with g for q and other weights. The stored scores give p without a third product.
@triton.jit(do_not_specialize=["images"])
def _backward_kernel(
    grad: tl.tensor, grad_strides: tl.tuple, tokens: tl.tensor, token_strides: tl.tuple,
    rows: tl.tensor, row_stride: int, images: int, out: tl.tensor, scores: tl.tensor, log_sums: tl.tensor,
    queries_grad: tl.tensor,
    H: tl.constexpr, T: tl.constexpr, D: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr,
) -> None:  # fmt: skip
    item, heads, image, count = _place(rows, row_stride, images, H, T)
    parts = tiles.span(0, FIRST), tiles.span(FIRST, SECOND)
    g, reach = _scaled(grad, grad_strides, item, heads, parts, H, D)
    expected = tl.sum(g[0] * tiles.load_dense(out, item, heads, parts[0], H, D), 1)
    expected += tl.sum(g[1] * tiles.load_dense(out, item, heads, parts[1], H, D), 1)
    log_sum = tl.load(log_sums + item * H + heads, mask=heads < H, other=0.0)

    largest = tl.full([_HEADS], _TINY, tl.float32)
    sums = [tl.zeros([_HEADS, dims.shape[0]], tl.float32) for dims in parts]
    for start in range(0, T, _TOKENS):
        places = tiles.span(start, _TOKENS)
        x = [tiles.load(tokens, token_strides, image, places, dims, count, D) for dims in parts]
        pull = _products(g, x)
        logs = tiles.load_dense(scores, item, heads, places, H, T) - log_sum[:, None]
        weights = tl.exp(tl.where(places[None, :] < T, logs, -float("inf"))) * (pull - expected[:, None])

        new_largest = tl.maximum(largest, tl.max(tl.abs(weights), 1))  # The sums are kept in units of this.
        weights, kept, largest = weights / new_largest[:, None], (largest / new_largest)[:, None], new_largest
        sums = [_times(weights, x[part], sums[part] * kept) for part in (0, 1)]

    tiles.store(queries_grad, item, heads, parts[0], H, D, sums[0] * (largest[:, None] * reach))
    tiles.store(queries_grad, item, heads, parts[1], H, D, sums[1] * (largest[:, None] * reach))


def _launch(kernel: Any, vectors: Tensor, tokens: Tensor, rows: Tensor, *buffers: Tensor) -> None:
    images, count, width = tokens.shape
    stages = 2 if tokens[0, 0].nbytes <= 768 else 1  # Narrow tokens leave shared memory for loading the next tile.
    launch(
        kernel, len(vectors) * cdiv(vectors.shape[1], _HEADS.value), vectors, vectors.stride(), tokens, tokens.stride(),
        rows, rows.stride(0), images, *buffers, vectors.shape[1], count, width,
        *two_blocks(width, 16), num_warps=8, num_stages=stages,
    )  # fmt: skip


def _forward_outputs(queries: Tensor, tokens: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    items = queries.shape[:2]
    return buffer(queries, *queries.shape), buffer(queries, *items, tokens.shape[1]), buffer(queries, *items)


def _forward(queries: Tensor, tokens: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result [B, H, D], the scores [B, H, T] and their log-sum-exp [B, H]."""
    outputs = _forward_outputs(queries, tokens, rows)
    _launch(_forward_kernel, queries, tokens, rows, *outputs)
    return outputs


def _backward_outputs(grad: Tensor, queries: Tensor, *_: Tensor) -> list[Tensor]:
    return [buffer(grad, *grad.shape, dtype=queries.dtype)]


def _backward(
    grad: Tensor, queries: Tensor, tokens: Tensor, rows: Tensor, out: Tensor, scores: Tensor, log_sums: Tensor
) -> list[Tensor]:
    outputs = _backward_outputs(grad, queries)
    _launch(_backward_kernel, grad, tokens, rows, out, scores, log_sums, *outputs)
    return outputs


backward = register("class_attention_backward", _backward, _backward_outputs)
forward = register_differentiable("class_attention", _forward, _forward_outputs, backward)


def class_attention(queries: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
    return forward(queries, tokens, rows)[0]
