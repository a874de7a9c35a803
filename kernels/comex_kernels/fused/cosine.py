"""Cosine logits: the features' norms are summed in the product's own loop, so unit features are never stored.

Every product has tiles of `TALL` rows and `WIDE` columns, and each turn of a loop sums `DEEP` terms.
"""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from comex_kernels import plain
from comex_kernels.fused import tiles
from comex_kernels.fused.custom_ops import register, register_differentiable
from comex_kernels.fused.launch import buffer, cdiv, dot_precision, launch, matrices, tile_height
from comex_kernels.fused.tuning import MULTIPROCESSORS, run_fastest

NORM_FLOOR = tl.constexpr(plain.NORM_FLOOR)


@triton.jit
def _forward_kernel(
    feats: tl.tensor, feat_strides: tl.tuple, prototypes: tl.tensor, prototype_strides: tl.tuple,
    logits: tl.tensor, norms: tl.tensor, N: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
    PRECISION: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr, DEEP: tl.constexpr,
) -> None:  # fmt: skip
    head, tile = tiles.split(tl.program_id(0), tl.cdiv(N, TALL) * tl.cdiv(C, WIDE))
    rows, classes = tiles.place(tile, C, TALL, WIDE)

    products = tl.zeros([TALL, WIDE], tl.float32)
    squares = tl.zeros([TALL, DEEP], tl.float32)  # Summed after the loop, where threads exchange values only once.
    for start in range(0, D, DEEP):
        dims = tiles.span(start, DEEP)
        x = tiles.load(feats, feat_strides, head, rows, dims, N, D)
        w = tiles.load(prototypes, prototype_strides, head, classes, dims, C, D)
        products = tiles.dot(x, tl.trans(w), products, PRECISION)
        squares += x.to(tl.float32) * x.to(tl.float32)

    norm = tl.maximum(tl.sqrt(tl.sum(squares, 1)), NORM_FLOOR)
    tiles.store(logits, head, rows, classes, N, C, products * (1 / norm)[:, None])
    tl.store(norms + head * N + rows, norm, mask=(rows < N) & (tile % tl.cdiv(C, WIDE) == 0))


# The logits are y = x W^T / |x|. With g as their gradient, and d|x| / dx = x / |x|,
#     dx = (g W - x (g . y) / |x|) / |x|
#     dW = the sum over rows of g^T x / |x|
@triton.jit
def _feats_grad(
    program: int, grad: tl.tensor, grad_strides: tl.tuple, feats: tl.tensor, feat_strides: tl.tuple,
    prototypes: tl.tensor, prototype_strides: tl.tuple, logits: tl.tensor, norms: tl.tensor, feats_grad: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
    PRECISION: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr, DEEP: tl.constexpr,
) -> None:  # fmt: skip
    """`grad @ prototypes`, less its part along the feature itself, over the norm."""
    head, tile = tiles.split(program, tl.cdiv(N, TALL) * tl.cdiv(D, WIDE))
    rows, dims = tiles.place(tile, D, TALL, WIDE)

    pull = tl.zeros([TALL, WIDE], tl.float32)
    along = tl.zeros([TALL, DEEP], tl.float32)
    for start in range(0, C, DEEP):
        classes = tiles.span(start, DEEP)
        g = tiles.load(grad, grad_strides, head, rows, classes, N, C)
        pull = tiles.dot(g, tiles.load(prototypes, prototype_strides, head, classes, dims, C, D), pull, PRECISION)
        along += g * tiles.load_dense(logits, head, rows, classes, N, C)

    norm = tl.load(norms + head * N + rows, mask=rows < N, other=1.0)
    radial = tl.where(norm > NORM_FLOOR, tl.sum(along, 1) / norm, 0.0)  # A clamped norm is a constant.
    x = tiles.load(feats, feat_strides, head, rows, dims, N, D).to(tl.float32)
    tiles.store(feats_grad, head, rows, dims, N, D, (pull - x * radial[:, None]) * (1 / norm)[:, None])


@triton.jit
def _prototypes_grad(
    program: int, grad: tl.tensor, grad_strides: tl.tuple, feats: tl.tensor, feat_strides: tl.tuple,
    norms: tl.tensor, prototypes_grad: tl.tensor, N: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
    PRECISION: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr, DEEP: tl.constexpr,
) -> None:  # fmt: skip
    """`unit(feats).mT @ grad`, stored transposed, because few classes would not fill a tall tile.

    One program sums all rows of its tile, so the result is deterministic.
    """
    head, tile = tiles.split(program, tl.cdiv(D, TALL) * tl.cdiv(C, WIDE))
    dims, classes = tiles.place(tile, C, TALL, WIDE)

    total = tl.zeros([TALL, WIDE], tl.float32)
    for start in range(0, N, DEEP):
        rows = tiles.span(start, DEEP)
        norm = tl.load(norms + head * N + rows, mask=rows < N, other=1.0)
        g = tiles.load(grad, grad_strides, head, rows, classes, N, C) * (1 / norm)[:, None]
        total = tiles.dot(tl.trans(tiles.load(feats, feat_strides, head, rows, dims, N, D)), g, total, PRECISION)
    tiles.store(prototypes_grad, head, classes, dims, C, D, tl.trans(total))


@triton.jit
def _backward_kernel(
    grad: tl.tensor, grad_strides: tl.tuple, feats: tl.tensor, feat_strides: tl.tuple,
    prototypes: tl.tensor, prototype_strides: tl.tuple, logits: tl.tensor, norms: tl.tensor,
    feats_grad: tl.tensor, prototypes_grad: tl.tensor, prototype_programs: int,
    N: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
    PRECISION: tl.constexpr, TALL: tl.constexpr, WIDE: tl.constexpr, DEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Both gradients in one launch. The prototypes' programs come first, because they run longest."""
    program = tl.program_id(0)
    if program < prototype_programs:
        _prototypes_grad(
            program, grad, grad_strides, feats, feat_strides, norms, prototypes_grad,
            N, C, D, PRECISION, TALL, WIDE, DEEP,
        )  # fmt: skip
    else:
        _feats_grad(
            program - prototype_programs, grad, grad_strides, feats, feat_strides, prototypes, prototype_strides,
            logits, norms, feats_grad, N, C, D, PRECISION, TALL, WIDE, DEEP,
        )  # fmt: skip


class Candidate(NamedTuple):
    programs: int
    tall: int
    wide: int
    deep: int


@cache
def candidates(heads: int, n: int, c: int, d: int, tall: int, is_forward: bool) -> tuple[Candidate, ...]:
    """The widest tile that fills the card comes first, or else the narrowest."""
    found = []
    for wide, deep in (64, 32), (32, 32), (16, 64):
        logit_tiles = cdiv(n, tall) * cdiv(c, wide)
        grad_tiles = cdiv(d, tall) * cdiv(c, wide) + cdiv(n, tall) * cdiv(d, wide)
        found.append(Candidate(heads * (logit_tiles if is_forward else grad_tiles), tall, wide, deep))
    return tuple(sorted(found, key=lambda each: -min(each.programs, MULTIPROCESSORS)))


def _launch_forward(how: Candidate, feats: Tensor, prototypes: Tensor, logits: Tensor, norms: Tensor) -> None:
    (n, d), c = feats.shape[-2:], prototypes.shape[-2]
    launch(
        _forward_kernel, how.programs, *matrices(feats), *matrices(prototypes), logits, norms, n, c, d,
        dot_precision(feats), how.tall, how.wide, how.deep, num_warps=4, num_stages=3,
    )  # fmt: skip


def _launch_backward(
    how: Candidate, grad: Tensor, feats: Tensor, prototypes: Tensor, logits: Tensor, norms: Tensor, *grads: Tensor
) -> None:
    (n, d), c = feats.shape[-2:], prototypes.shape[-2]
    prototype_programs = norms.numel() // n * cdiv(d, how.tall) * cdiv(c, how.wide)
    launch(
        _backward_kernel, how.programs, *matrices(grad), *matrices(feats), *matrices(prototypes), logits, norms, *grads,
        prototype_programs, n, c, d, dot_precision(feats), how.tall, how.wide, how.deep, num_warps=4, num_stages=2,
    )  # fmt: skip


def _candidates_for(feats: Tensor, prototypes: Tensor, is_forward: bool) -> tuple[Candidate, ...]:
    n, d = feats.shape[-2:]
    return candidates(feats.numel() // (n * d), n, prototypes.shape[-2], d, tile_height(feats), is_forward)


def _forward_outputs(feats: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    return buffer(feats, *feats.shape[:-1], prototypes.shape[-2]), buffer(feats, *feats.shape[:-1])


def _forward(feats: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """The logits [..., N, C] and the features' clamped norms [..., N]."""
    logits, norms = _forward_outputs(feats, prototypes)
    run_fastest(_launch_forward, _candidates_for(feats, prototypes, is_forward=True), feats, prototypes, logits, norms)
    return logits, norms


def _backward_outputs(grad: Tensor, feats: Tensor, prototypes: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return buffer(grad, *feats.shape, dtype=feats.dtype), buffer(grad, *prototypes.shape, dtype=prototypes.dtype)


def _backward(grad: Tensor, feats: Tensor, prototypes: Tensor, logits: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    feats_grad, prototypes_grad = _backward_outputs(grad, feats, prototypes)
    choices = _candidates_for(feats, prototypes, is_forward=False)
    run_fastest(_launch_backward, choices, grad, feats, prototypes, logits, norms, feats_grad, prototypes_grad)
    return feats_grad, prototypes_grad


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, Tensor]:
    return backward(grad, *ctx.saved_tensors)


forward = register_differentiable("cosine_logits", _forward, _forward_outputs, _save, _differentiate)
backward = register("cosine_logits_backward", _backward, _backward_outputs)


def cosine_logits(feats: Tensor, prototypes: Tensor) -> Tensor:
    return forward(feats, prototypes)[0]
