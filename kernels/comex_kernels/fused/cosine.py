"""Cosine logits: the features' norms are summed in the product's own loop, so unit features are never stored.

Every product has tiles of `TALL` rows and `WIDE` columns, and each turn of a loop sums `DEEP` terms.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from comex_kernels import plain
from comex_kernels.fused import tiles
from comex_kernels.fused.custom_ops import register, register_differentiable
from comex_kernels.fused.launch import block, buffer, cdiv, chunk, launch, matrices, summed, tile_height
from comex_kernels.fused.tile_table import choose

NORM_FLOOR = tl.constexpr(plain.NORM_FLOOR)
_CLASSES_IN_A_PART = 512
# Where a gradient has this many programs, more parts would only add traffic.
_ENOUGH_PROGRAMS = 660


@triton.jit
def _forward_kernel(
    feats: tl.tensor, FEAT_STRIDES: tl.constexpr, prototypes: tl.tensor, PROTOTYPE_STRIDES: tl.constexpr,
    logits: tl.tensor, norms: tl.tensor, N: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr, DEEP: tl.constexpr,
) -> None:  # fmt: skip
    head, tile = tiles.split(tl.program_id(0), tl.cdiv(N, TALL) * tl.cdiv(C, WIDE))
    rows, classes = tiles.place(tile, C, TALL, WIDE)

    products = tl.zeros([TALL, WIDE], tl.float32)
    squares = tl.zeros([TALL, DEEP], tl.float32)  # Summed after the loop, where threads exchange values only once.
    for start in range(0, D, DEEP):
        dims = tiles.span(start, DEEP)
        x = tiles.load(feats, FEAT_STRIDES, head, rows, dims, N, D)
        w = tiles.load(prototypes, PROTOTYPE_STRIDES, head, classes, dims, C, D)
        products = tiles.dot(x, tl.trans(w), products)
        squares += x.to(tl.float32) * x.to(tl.float32)

    norm = tl.maximum(tl.sqrt(tl.sum(squares, 1)), NORM_FLOOR)
    tiles.store(logits, head, rows, classes, N, C, products * (1 / norm)[:, None])
    tl.store(norms + head * N + rows, norm, mask=(rows < N) & (tile % tl.cdiv(C, WIDE) == 0))


# The logits are y = x W^T / |x|. With g as their gradient, and d|x| / dx = x / |x|,
#     dx = (g W - x (g . y) / |x|) / |x|
#     dW = the sum over rows of g^T x / |x|
@triton.jit
def _backward_kernel(
    grad: tl.tensor, GRAD_STRIDES: tl.constexpr, feats: tl.tensor, FEAT_STRIDES: tl.constexpr,
    prototypes: tl.tensor, PROTOTYPE_STRIDES: tl.constexpr, logits: tl.tensor, norms: tl.tensor,
    feats_parts: tl.tensor, prototypes_parts: tl.tensor, feats_programs: int,
    N: tl.constexpr, C: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, CLASSES: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr, DEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Both gradients in one launch, in parts of `CLASSES` and of `ROWS` terms, so that no program has a long loop."""
    total = tl.zeros([TALL, WIDE], tl.float32)
    if tl.program_id(0) < feats_programs:
        part, tile = tiles.split(tl.program_id(0), tl.cdiv(N, TALL) * tl.cdiv(D, WIDE))
        head, own_part = tiles.split(part, tl.cdiv(C, CLASSES))
        rows, dims = tiles.place(tile, D, TALL, WIDE)
        along = tl.zeros([TALL, DEEP], tl.float32)
        for start in range(0, CLASSES, DEEP):
            terms = tiles.span(own_part * CLASSES + start, DEEP)
            g = tiles.load(grad, GRAD_STRIDES, head, rows, terms, N, C)
            total = tiles.dot(g, tiles.load(prototypes, PROTOTYPE_STRIDES, head, terms, dims, C, D), total)
            along += g * tiles.load_dense(logits, head, rows, terms, N, C)
        norm = tl.load(norms + head * N + rows, mask=rows < N, other=1.0)
        radial = tl.where(norm > NORM_FLOOR, tl.sum(along, 1) / norm, 0.0)  # A clamped norm is a constant.
        x = tiles.load(feats, FEAT_STRIDES, head, rows, dims, N, D).to(tl.float32)
        tiles.store(feats_parts, part, rows, dims, N, D, (total - x * radial[:, None]) * (1 / norm)[:, None])
    else:
        part, tile = tiles.split(tl.program_id(0) - feats_programs, tl.cdiv(C, TALL) * tl.cdiv(D, WIDE))
        head, own_part = tiles.split(part, tl.cdiv(N, ROWS))
        classes, dims = tiles.place(tile, D, TALL, WIDE)
        for start in range(0, ROWS, DEEP):
            terms = tiles.span(own_part * ROWS + start, DEEP)
            inverse = 1 / tl.load(norms + head * N + terms, mask=terms < N, other=1.0)
            g = tiles.load(grad, GRAD_STRIDES, head, terms, classes, N, C)
            x = tiles.load(feats, FEAT_STRIDES, head, terms, dims, N, D)
            if x.dtype == tl.bfloat16:  # Unscaled, it needs no low half.
                g *= inverse[:, None]
            else:
                x *= inverse[:, None]
            total = tiles.dot(tl.trans(g), x, total)
        tiles.store(prototypes_parts, part, classes, dims, C, D, total)


class Tiling(NamedTuple):
    rows_in_a_part: int
    tall: int
    wide: int
    deep: int


def _plan(feats: Tensor, prototypes: Tensor) -> tuple[Tiling, int, int, int, int]:
    """The tiling, and the numbers of heads, rows, classes and features."""
    (n, d), tall = feats.shape[-2:], tile_height(feats)
    shape = feats.numel() // (n * d), n, prototypes.shape[-2], d
    candidates = Tiling(128, tall, 64, 32), Tiling(256, tall, 2 * tall, 32), Tiling(128, tall, 32, 32)
    return choose("cosine_logits", shape, candidates, feats), *shape


def _forward_outputs(feats: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    return buffer(feats, *feats.shape[:-1], prototypes.shape[-2]), buffer(feats, *feats.shape[:-1])


def _forward(feats: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """The logits [..., N, C] and the features' clamped norms [..., N]."""
    logits, norms = _forward_outputs(feats, prototypes)
    how, heads, n, c, d = _plan(feats, prototypes)
    wide = block(c, how.wide)
    launch(
        _forward_kernel, heads * cdiv(n, how.tall) * cdiv(c, wide), *matrices(feats), *matrices(prototypes),
        logits, norms, n, c, d, how.tall, wide, how.deep,
    )  # fmt: skip
    return logits, norms


def _backward_outputs(grad: Tensor, feats: Tensor, prototypes: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return buffer(grad, *feats.shape, dtype=feats.dtype), buffer(grad, *prototypes.shape, dtype=prototypes.dtype)


def _backward(grad: Tensor, feats: Tensor, prototypes: Tensor, logits: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    how, heads, n, c, d = _plan(feats, prototypes)

    def in_parts(like: Tensor, terms: int, least: int) -> tuple[int, int, Tensor]:
        """For the gradient of `like`: the terms in a part, the programs, and the parts."""
        tile_count = heads * cdiv(like.shape[-2], how.tall) * cdiv(d, how.wide)
        length = chunk(terms, how.deep, min(cdiv(terms, least), _ENOUGH_PROGRAMS // tile_count))
        count = cdiv(terms, length)
        dtype = like.dtype if count == 1 else grad.dtype
        return length, count * tile_count, buffer(grad, heads, count, *like.shape[-2:], dtype=dtype)

    classes, feats_programs, feats_parts = in_parts(feats, c, _CLASSES_IN_A_PART)
    rows, prototypes_programs, prototypes_parts = in_parts(prototypes, n, how.rows_in_a_part)
    launch(
        _backward_kernel, feats_programs + prototypes_programs, *matrices(grad), *matrices(feats),
        *matrices(prototypes), logits, norms, feats_parts, prototypes_parts, feats_programs, n, c, d, rows, classes,
        how.tall, how.wide, how.deep,
    )  # fmt: skip
    return summed(feats_parts, feats), summed(prototypes_parts, prototypes)


backward = register("cosine_logits_backward", _backward, _backward_outputs)
forward = register_differentiable("cosine_logits", _forward, _forward_outputs, backward)


def cosine_logits(feats: Tensor, prototypes: Tensor) -> Tensor:
    return forward(feats, prototypes)[0]
