from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from bench.baselines.baseline import aggregate, sharpen
from bench.timed.op_cases import CLUSTERS, SCALES, WIDTH, Op, cases, dtypes, measure_op, queue_inputs, scales
from comex_kernels import pack_queue, queue_aggregate


def ours(feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, own: Tensor, **options: Any) -> Tensor:
    return queue_aggregate(feats, queue_feats, queue_targets, targets=own, sharp=0.5, **options)


def einsums(feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, own: Tensor) -> Tensor:
    return sharpen(0.5 * own + 0.5 * aggregate(feats, queue_feats, queue_targets, 0.1), 0.5)


@cases("SDPA", "Triton, packed")
@dtypes
@scales
def test_queue_aggregate(benchmark: Any, case: str, dtype: torch.dtype, scale: int) -> None:
    inputs = queue_inputs(scale, dtype)
    # Its fused kernels need values as wide as the keys. A queue could be stored so, so the padding is not timed.
    values = pad(inputs[2], (0, WIDTH - CLUSTERS))

    def attention(feats: Tensor, queue_feats: Tensor, _: Tensor, own: Tensor) -> Tensor:
        neighbours = scaled_dot_product_attention(feats, queue_feats, values, scale=10)[..., :CLUSTERS]
        return sharpen(0.5 * own + 0.5 * neighbours, 0.5)

    # The trainer keeps its queue packed.
    packed = partial(ours, packed=pack_queue(*inputs[1:3], backend="torch"), backend="triton")
    others: dict[str, Op] = {"official-style": einsums, "SDPA": attention, "Triton, packed": packed}
    measure_op(benchmark, f"queue_aggregate, {SCALES[scale]}", case, ours, others, inputs)
