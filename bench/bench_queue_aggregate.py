from typing import Any

from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from bench.baseline import aggregate, sharpen
from bench.op_cases import (
    CLUSTERS,
    HEADS,
    NOVEL_ROWS,
    QUEUE,
    VIEWS,
    WIDTH,
    cases,
    distributions,
    measure_op,
    scales,
    shape_name,
    unit_rows,
)
from comex_kernels import Backend, queue_aggregate


def ours(feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, own: Tensor, backend: Backend) -> Tensor:
    return queue_aggregate(feats, queue_feats, queue_targets, targets=own, sharp=0.5, backend=backend)


def einsums(feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, own: Tensor) -> Tensor:
    return sharpen(0.5 * own + 0.5 * aggregate(feats, queue_feats, queue_targets, 0.1), 0.5)


@scales
@cases("SDPA")
def test_queue_aggregate(benchmark: Any, case: str, scale: int) -> None:
    rows, slots = (HEADS, VIEWS, scale * NOVEL_ROWS), (HEADS, VIEWS, scale * QUEUE)
    inputs = [
        unit_rows(*rows, WIDTH).requires_grad_(),
        unit_rows(*slots, WIDTH),
        distributions(*slots, CLUSTERS),
        distributions(*rows, CLUSTERS),
    ]
    # Its fused kernels need values as wide as the keys. A queue could be stored so, so the padding is not timed.
    values = pad(inputs[2], (0, WIDTH - CLUSTERS))

    def attention(feats: Tensor, queue_feats: Tensor, _: Tensor, own: Tensor) -> Tensor:
        neighbours = scaled_dot_product_attention(feats, queue_feats, values, scale=10)[..., :CLUSTERS]
        return sharpen(0.5 * own + 0.5 * neighbours, 0.5)

    measure_op(
        benchmark,
        f"queue_aggregate, {shape_name(scale)}",
        case,
        ours,
        {"official-style": einsums, "SDPA": attention},
        inputs,
    )
