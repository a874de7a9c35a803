from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bench.baselines.baseline import dense_swapped_loss
from bench.timed.op_cases import BASE_CLASSES, HEADS, SCALES, cases, dtypes, loss_inputs, measure_op, scales
from comex_kernels import Backend, swapped_cross_entropy


def ours(base: Tensor, novel: Tensor, labels: Tensor, targets: Tensor, backend: Backend) -> Tensor:
    return swapped_cross_entropy(base, novel, labels, targets, BASE_CLASSES, backend=backend).mean()


def dense(base: Tensor, novel: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """It fills the targets by slices. The official code's boolean masks wait for the device, so no graph holds them."""
    logits = torch.cat([base.expand(HEADS, -1, -1, -1), novel], -1)
    wanted = torch.zeros_like(logits, dtype=torch.float32)
    wanted[:, :, : len(labels), :BASE_CLASSES] = one_hot(labels, BASE_CLASSES)
    wanted[:, :, len(labels) :, BASE_CLASSES:] = targets
    return dense_swapped_loss(logits.transpose(0, 1), wanted.transpose(0, 1), 0.1)


@cases()
@dtypes
@scales
def test_swapped_cross_entropy(benchmark: Any, case: str, dtype: torch.dtype, scale: int) -> None:
    inputs = loss_inputs(scale, dtype)
    measure_op(benchmark, f"swapped_cross_entropy, {SCALES[scale]}", case, ours, {"official-style": dense}, inputs)
