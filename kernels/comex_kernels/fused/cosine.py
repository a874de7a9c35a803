"""Cosine logits: the features' norms are summed in the product's own loop, so unit features are never stored."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from comex_kernels import plain
from comex_kernels.fused import tiles
from comex_kernels.fused.launch import block, buffer, dot_precision, launch, matrices

NORM_FLOOR = tl.constexpr(plain.NORM_FLOOR)


@triton.jit
def _forward_kernel(
    feats: tl.tensor, feat_strides: tl.tuple, prototypes: tl.tensor, prototype_strides: tl.tuple,
    logits: tl.tensor, norms: tl.tensor, N: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    head, tile = tiles.split(tl.program_id(0), tl.cdiv(N, BLOCK_N) * tl.cdiv(C, BLOCK_C))
    rows = tiles.span(tile // tl.cdiv(C, BLOCK_C) * BLOCK_N, BLOCK_N)
    class_block = tile % tl.cdiv(C, BLOCK_C)
    classes = tiles.span(class_block * BLOCK_C, BLOCK_C)

    products = tl.zeros([BLOCK_N, BLOCK_C], tl.float32)
    squares = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, D, BLOCK_D):
        dims = tiles.span(start, BLOCK_D)
        x = tiles.load(feats, feat_strides, head, rows, dims, N, D)
        w = tiles.load(prototypes, prototype_strides, head, classes, dims, C, D)
        products = tiles.dot(x, tl.trans(w), products, PRECISION)
        squares += tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)

    norm = tl.maximum(tl.sqrt(squares), NORM_FLOOR)
    tiles.store(logits, head, rows, classes, N, C, products / norm[:, None])
    tl.store(norms + head * N + rows, norm, mask=(rows < N) & (class_block == 0))


@triton.jit
def _feats_grad(
    program: int, grad: tl.tensor, grad_strides: tl.tuple, feats: tl.tensor, feat_strides: tl.tuple,
    prototypes: tl.tensor, prototype_strides: tl.tuple, logits: tl.tensor, norms: tl.tensor, feats_grad: tl.tensor,
    N: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """`grad @ prototypes`, less its part along the feature itself, over the norm."""
    head, tile = tiles.split(program, tl.cdiv(N, BLOCK_N) * tl.cdiv(D, BLOCK_D))
    rows = tiles.span(tile // tl.cdiv(D, BLOCK_D) * BLOCK_N, BLOCK_N)
    dims = tiles.span(tile % tl.cdiv(D, BLOCK_D) * BLOCK_D, BLOCK_D)

    pull = tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    radial = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, C, BLOCK_C):
        classes = tiles.span(start, BLOCK_C)
        g = tiles.load(grad, grad_strides, head, rows, classes, N, C)
        pull = tiles.dot(g, tiles.load(prototypes, prototype_strides, head, classes, dims, C, D), pull, PRECISION)
        radial += tl.sum(g * tiles.load_dense(logits, head, rows, classes, N, C), 1)

    norm = tl.load(norms + head * N + rows, mask=rows < N, other=1.0)
    radial = tl.where(norm > NORM_FLOOR, radial / norm, 0.0)  # A clamped norm is a constant.
    x = tiles.load(feats, feat_strides, head, rows, dims, N, D).to(tl.float32)
    tiles.store(feats_grad, head, rows, dims, N, D, (pull - x * radial[:, None]) / norm[:, None])


@triton.jit
def _prototypes_grad(
    program: int, grad: tl.tensor, grad_strides: tl.tuple, feats: tl.tensor, feat_strides: tl.tuple,
    norms: tl.tensor, prototypes_grad: tl.tensor, N: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """`grad.mT @ unit(feats)`. One program sums all rows of its tile, so the result is deterministic."""
    head, tile = tiles.split(program, tl.cdiv(C, BLOCK_C) * tl.cdiv(D, BLOCK_D))
    classes = tiles.span(tile // tl.cdiv(D, BLOCK_D) * BLOCK_C, BLOCK_C)
    dims = tiles.span(tile % tl.cdiv(D, BLOCK_D) * BLOCK_D, BLOCK_D)

    total = tl.zeros([BLOCK_C, BLOCK_D], tl.float32)
    for start in range(0, N, BLOCK_N):
        rows = tiles.span(start, BLOCK_N)
        norm = tl.load(norms + head * N + rows, mask=rows < N, other=1.0)
        g = tiles.load(grad, grad_strides, head, rows, classes, N, C) / norm[:, None]
        total = tiles.dot(tl.trans(g), tiles.load(feats, feat_strides, head, rows, dims, N, D), total, PRECISION)
    tiles.store(prototypes_grad, head, classes, dims, C, D, total)


@triton.jit
def _backward_kernel(
    grad: tl.tensor, grad_strides: tl.tuple, feats: tl.tensor, feat_strides: tl.tuple,
    prototypes: tl.tensor, prototype_strides: tl.tuple, logits: tl.tensor, norms: tl.tensor,
    feats_grad: tl.tensor, prototypes_grad: tl.tensor, prototype_programs: int,
    N: tl.constexpr, C: tl.constexpr, D: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """Both gradients in one launch. The prototypes' programs come first, because they run longest."""
    program = tl.program_id(0)
    if program < prototype_programs:
        _prototypes_grad(
            program, grad, grad_strides, feats, feat_strides, norms, prototypes_grad,
            N, C, D, PRECISION, BLOCK_N, BLOCK_C, BLOCK_D,
        )  # fmt: skip
    else:
        _feats_grad(
            program - prototype_programs, grad, grad_strides, feats, feat_strides, prototypes, prototype_strides,
            logits, norms, feats_grad, N, C, D, PRECISION, BLOCK_N, BLOCK_C, BLOCK_D,
        )  # fmt: skip


def _forward_outputs(feats: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    return buffer(feats, *feats.shape[:-1], prototypes.shape[-2]), buffer(feats, *feats.shape[:-1])


@torch.library.custom_op("comex::cosine_logits", mutates_args=())
def forward(feats: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """The logits [..., N, C] and the features' clamped norms [..., N]."""
    logits, norms = _forward_outputs(feats, prototypes)
    (n, d), c = feats.shape[-2:], prototypes.shape[-2]
    block_n, block_c = block(n, 32), block(c, 64)
    launch(
        _forward_kernel, norms.numel() // n * triton.cdiv(n, block_n) * triton.cdiv(c, block_c),
        *matrices(feats), *matrices(prototypes), logits, norms, n, c, d, dot_precision(feats),
        block_n, block_c, BLOCK_D=block(d, 32), num_warps=4, num_stages=3,
    )  # fmt: skip
    return logits, norms


def _backward_outputs(grad: Tensor, feats: Tensor, prototypes: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return buffer(grad, *feats.shape, dtype=feats.dtype), buffer(grad, *prototypes.shape, dtype=prototypes.dtype)


@torch.library.custom_op("comex::cosine_logits_backward", mutates_args=())
def backward(grad: Tensor, feats: Tensor, prototypes: Tensor, logits: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    feats_grad, prototypes_grad = _backward_outputs(grad, feats, prototypes)
    (n, d), c = feats.shape[-2:], prototypes.shape[-2]
    block_n, block_c, block_d = block(n, 32), block(c, 32), block(d, 64)
    columns = norms.numel() // n * triton.cdiv(d, block_d)
    prototype_programs = columns * triton.cdiv(c, block_c)
    launch(
        _backward_kernel, prototype_programs + columns * triton.cdiv(n, block_n),
        *matrices(grad), *matrices(feats), *matrices(prototypes), logits, norms, feats_grad, prototypes_grad,
        prototype_programs, n, c, d, dot_precision(feats), block_n, block_c, block_d,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    return feats_grad, prototypes_grad


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, Tensor]:
    return backward(grad, *ctx.saved_tensors)


forward.register_fake(_forward_outputs)
backward.register_fake(_backward_outputs)
forward.register_autograd(_differentiate, setup_context=_save)


def cosine_logits(feats: Tensor, prototypes: Tensor) -> Tensor:
    return forward(feats, prototypes)[0]
