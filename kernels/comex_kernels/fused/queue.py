"""Queue aggregation's launchers. The [N, Q] similarities are never stored: the backward pass computes them again."""

from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from comex_kernels.fused import queue_kernels as kernels
from comex_kernels.fused.custom_ops import register, register_differentiable
from comex_kernels.fused.launch import INTERPRETED, block, buffer, cdiv, dot_precision, launch, matrices, tile_height
from comex_kernels.fused.tuning import MULTIPROCESSORS, run_fastest


class Candidate(NamedTuple):
    programs: int
    spans: int
    span: int
    """The number of slots in each span but the last."""
    block_n: int
    block_q: int


@cache
def candidates(problems: int, n: int, q: int, block_n: int) -> tuple[Candidate, ...]:
    """More spans give more programs, and more parts to write and merge."""
    row_blocks, found = problems * cdiv(n, block_n), []
    for wanted, most_slots in (MULTIPROCESSORS, 64), (MULTIPROCESSORS * 3 // 2, 32), (MULTIPROCESSORS // 2, 64):
        span = min(q, max(16, cdiv(q, cdiv(wanted, row_blocks))))
        block_q = block(span, most_slots if span <= most_slots else 32)  # A loop over tiles needs more registers.
        if block_q < span < q:  # Rounding down loses no program, and leaves no tile half empty.
            span -= span % block_q
        found.append(Candidate(row_blocks * cdiv(q, span), cdiv(q, span), span, block_n, block_q))
    return tuple(dict.fromkeys(found))


def _candidates_for(feats: Tensor, queue_feats: Tensor) -> tuple[Candidate, ...]:
    n, d = feats.shape[-2:]
    return candidates(feats.numel() // (n * d), n, queue_feats.shape[-2], tile_height(feats))


def _row_blocks(log_sums: Tensor, k: int) -> tuple[int, int, int]:
    """The programs of a kernel that goes through whole rows of `k` clusters, and its tile's height and width."""
    n, block_k = log_sums.shape[-1], block(k, 256)
    block_n = 64 if INTERPRETED else 4  # The interpreter runs one program after another.
    return log_sums.numel() // n * cdiv(n, block_n), block_n, block_k


def _launch_forward(
    how: Candidate, feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, targets: Tensor | None,
    ready: Tensor | None, out: Tensor, neighbours: Tensor, log_sums: Tensor,
    temperature: float, alpha: float, sharp: float,
) -> None:  # fmt: skip
    (n, d), (q, k) = feats.shape[-2:], queue_targets.shape[-2:]
    count = log_sums.numel() // n * how.spans
    parts, part_sums = buffer(out, count, n, k), buffer(out, count, 2, n)
    launch(
        kernels.attend_kernel, how.programs, *matrices(feats), *matrices(queue_feats), *matrices(queue_targets),
        parts, part_sums, 1 / temperature, n, q, d, k, dot_precision(feats), how.span, how.block_n, how.block_q,
        DEEP=32, WIDE=32, num_warps=4, num_stages=2,
    )  # fmt: skip
    own = (None, (0, 0, 0)) if targets is None else matrices(targets)
    programs, *tile = _row_blocks(log_sums, k)
    launch(
        kernels.merge_kernel, programs, parts, part_sums, *own, ready, out, neighbours, log_sums, alpha, 1 / sharp,
        how.spans, n, k, *tile,
    )  # fmt: skip


def _launch_backward(
    how: Candidate, grad: Tensor, feats: Tensor, queue_feats: Tensor, queue_targets: Tensor,
    neighbours: Tensor, log_sums: Tensor, feats_grad: Tensor, temperature: float,
) -> None:  # fmt: skip
    (n, d), (q, k) = feats.shape[-2:], queue_targets.shape[-2:]
    parts = buffer(grad, log_sums.numel() // n, how.spans, n, d)
    launch(
        kernels.feats_grad_kernel, how.programs, *matrices(grad), *matrices(feats), *matrices(queue_feats),
        *matrices(queue_targets), neighbours, log_sums, parts, 1 / temperature, n, q, d, k, dot_precision(feats),
        how.span, how.block_n, how.block_q, DEEP=32, WIDE=32, num_warps=4, num_stages=2,
    )  # fmt: skip
    launch(kernels.sum_parts_kernel, len(parts) * cdiv(n * d, 512), parts, feats_grad, how.spans, n * d, 512)


def _forward_outputs(
    feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    rows, k = feats.shape[:-1], queue_targets.shape[-1]
    return buffer(feats, *rows, k), buffer(feats, *rows, k), buffer(feats, *rows)


def _forward(
    feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, targets: Tensor | None, ready: Tensor | None,
    temperature: float, alpha: float, sharp: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The result and the neighbours' targets [..., N, K], and the similarities' log-sum-exp [..., N]."""
    outputs = _forward_outputs(feats, queue_feats, queue_targets)
    run_fastest(
        _launch_forward, _candidates_for(feats, queue_feats), feats, queue_feats, queue_targets, targets, ready,
        *outputs, temperature, alpha, sharp,
    )  # fmt: skip
    return outputs


def _backward_output(grad: Tensor, feats: Tensor, *_: Any) -> Tensor:
    return buffer(feats, *feats.shape, dtype=feats.dtype)


def _backward(
    grad: Tensor, feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, targets: Tensor | None,
    ready: Tensor | None, out: Tensor, neighbours: Tensor, log_sums: Tensor,
    temperature: float, alpha: float, sharp: float,
) -> Tensor:  # fmt: skip
    feats_grad = _backward_output(grad, feats)
    if targets is not None:
        neighbours_grad = buffer(out, *out.shape)
        programs, *tile = _row_blocks(log_sums, out.shape[-1])
        launch(
            kernels.unsharpen_kernel, programs, *matrices(grad), *matrices(targets), ready, out, neighbours,
            neighbours_grad, alpha, 1 / sharp, *out.shape[-2:], *tile,
        )  # fmt: skip
        grad = neighbours_grad
    run_fastest(
        _launch_backward, _candidates_for(feats, queue_feats), grad, feats, queue_feats, queue_targets,
        neighbours, log_sums, feats_grad, temperature,
    )  # fmt: skip
    return feats_grad


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    return backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 7


forward = register_differentiable("queue_aggregate", _forward, _forward_outputs, _save, _differentiate)
backward = register("queue_aggregate_backward", _backward, _backward_output)


def queue_aggregate(*args: Any) -> Tensor:
    return forward(*args)[0]
