"""Queue aggregation's launchers. The [N, Q] similarities are never stored: the backward pass computes them again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from comex_kernels.fused import queue_kernels as kernels
from comex_kernels.fused.custom_ops import register, register_differentiable
from comex_kernels.fused.launch import (
    INTERPRETED,
    block,
    buffer,
    cdiv,
    chunk,
    launch,
    matrices,
    summed,
    tile_height,
    two_blocks,
)  # fmt: skip
from comex_kernels.fused.tile_table import choose
from comex_kernels.plain.heads import packed_widths


class Tiling(NamedTuple):
    programs: int
    """How many it aims at. More take more spans, and so more parts to write and merge."""
    block_n: int
    block_q: int
    deep: int
    """The most features that a program holds."""
    left: int
    """The most clusters that it holds, besides 32 more."""
    wide: int
    """The most features whose gradient it sums."""
    stages: int


def candidates(d: int, k: int, height: int) -> list[Tiling]:
    """Only sm_90 has the shared memory to hold the paper's whole rows."""
    holding = [Tiling(programs, 64, 32, 256, 128, 256, 2) for programs in (132, 660)]
    streaming = [Tiling(programs, height, 32, 32, height, 2 * height, 2) for programs in (264, 1056)]
    return holding + streaming if height == 64 and d <= 256 and k <= 160 else streaming


def _plan(feats: Tensor, queue: Tensor, k: int) -> tuple[Tiling, tuple[int, ...], int, list[Any]]:
    """The tiling, the sizes, the number of spans, and the constants that both main kernels take."""
    (n, d), q = feats.shape[-2:], queue.shape[-3]
    shape = feats.numel() // (n * d), n, q, d, k
    how = choose("queue_aggregate", shape, candidates(d, k, tile_height(feats)), feats)
    span = chunk(q, how.block_q, how.programs // (shape[0] * cdiv(n, how.block_n)))
    tiles = how.block_n, how.block_q, block(d, how.deep), *two_blocks(min(k, how.left + 32), 16)
    return how, shape, cdiv(q, span), [n, q, d, k, *packed_widths(d, k), span, *tiles]


def _row_blocks(log_sums: Tensor, k: int) -> tuple[int, int, int]:
    """The programs of a kernel that goes through whole rows of `k` clusters, and its tile's height and width."""
    n, block_k = log_sums.shape[-1], block(k, 256)
    block_n = 64 if INTERPRETED else 4  # The interpreter runs one program after another.
    return log_sums.numel() // n * cdiv(n, block_n), block_n, block_k


def _packed_buffer(keys: Tensor, values: Tensor | None = None) -> Tensor:
    width = packed_widths(keys.shape[-1], 0 if values is None else values.shape[-1])[1]
    return buffer(keys, *keys.shape[:-1], 2, width, dtype=torch.bfloat16)


def _pack(keys: Tensor, values: Tensor | None) -> Tensor:
    return _filled(_packed_buffer(keys, values), keys, values)


def _filled(packed: Tensor, keys: Tensor, values: Tensor | None) -> Tensor:
    (n, d), k = keys.shape[-2:], 0 if values is None else values.shape[-1]
    block_n = 128 if INTERPRETED else 8
    launch(
        kernels.pack_kernel, keys.numel() // (n * d) * cdiv(n, block_n) * cdiv(packed.shape[-1], 128), *matrices(keys),
        *_if_given(values), packed, n, d, k, *packed_widths(d, k), block_n, 128,
    )  # fmt: skip
    return packed


def _forward_outputs(feats: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, k = feats.shape[:-1], rest[3]
    return buffer(feats, *rows, k), buffer(feats, *rows, k), buffer(feats, *rows), _packed_buffer(feats)


def _forward(
    feats: Tensor, queue: Tensor, targets: Tensor | None, ready: Tensor | None, k: int,
    temperature: float, alpha: float, sharp: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The result and the neighbours' targets [..., N, K], the similarities' log-sum-exp, and the packed features."""
    out, neighbours, log_sums, packed = _forward_outputs(feats, queue, targets, ready, k)
    _filled(packed, feats, None)
    how, (count, n, *_), spans, constants = _plan(feats, queue, k)
    parts, part_sums = buffer(out, count, spans, n, k), buffer(out, count, spans, 2, n)
    launch(
        kernels.attend_kernel, count * spans * cdiv(n, how.block_n) * cdiv(k, sum(constants[-2:])), packed,
        queue.contiguous(), parts, part_sums, 1 / temperature, *constants, num_stages=how.stages,
    )  # fmt: skip
    programs, *tile = _row_blocks(log_sums, k)
    launch(
        kernels.merge_kernel, programs, parts, part_sums, *_if_given(targets), ready, out, neighbours, log_sums,
        alpha, 1 / sharp, spans, n, k, *tile,
    )  # fmt: skip
    return out, neighbours, log_sums, packed


def _backward_outputs(grad: Tensor, feats: Tensor, *_: Any) -> list[Tensor]:
    return [buffer(feats, *feats.shape, dtype=feats.dtype)]


def _backward(
    grad: Tensor, feats: Tensor, queue: Tensor, targets: Tensor | None, ready: Tensor | None, k: int,
    temperature: float, alpha: float, sharp: float, out: Tensor, neighbours: Tensor, log_sums: Tensor, packed: Tensor,
) -> list[Tensor]:  # fmt: skip
    how, (count, n, _, d, _), spans, constants = _plan(feats, queue, k)
    neighbours_grad, means = _packed_buffer(out), buffer(out, count, n)
    programs, *tile = _row_blocks(log_sums, k)
    launch(
        kernels.unsharpen_kernel, programs, *matrices(grad), *_if_given(targets), ready, out, neighbours,
        neighbours_grad, means, alpha, 1 / sharp, n, k, *tile,
    )  # fmt: skip
    parts, wide = buffer(out, count, spans, n, d), block(d, how.wide)
    launch(
        kernels.feats_grad_kernel, count * spans * cdiv(n, how.block_n) * cdiv(d, wide), packed, queue.contiguous(),
        neighbours_grad, means, log_sums, parts, 1 / temperature, *constants, wide, num_stages=how.stages,
    )  # fmt: skip
    return [summed(parts, feats)]


def _if_given(targets: Tensor | None) -> tuple[Tensor | None, tuple[int, ...]]:
    return (None, (0, 0, 0)) if targets is None else matrices(targets)


pack_queue = register("pack_queue", _pack, _packed_buffer)
backward = register("queue_aggregate_backward", _backward, _backward_outputs)
forward = register_differentiable("queue_aggregate", _forward, _forward_outputs, backward)


def queue_aggregate(feats: Tensor, keys: Tensor, values: Tensor, packed: Tensor | None, *rest: Any) -> Tensor:
    queue = pack_queue(keys, values) if packed is None else packed.expand(*keys.shape[:-1], -1, -1)
    return forward(feats, queue, *rest[:2], values.shape[-1], *rest[2:])[0]
