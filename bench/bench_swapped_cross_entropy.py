from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bench.baseline import dense_swapped_loss
from bench.measure import DEVICE
from bench.null_gpu import has_no_values
from bench.op_cases import (
    BASE_CLASSES,
    BASE_ROWS,
    CLUSTERS,
    HEADS,
    NOVEL_ROWS,
    VIEWS,
    cases,
    distributions,
    measure_op,
    scales,
    shape_name,
    unit_rows,
)
from comex_kernels import Backend, swapped_cross_entropy


def ours(base: Tensor, novel: Tensor, labels: Tensor, targets: Tensor, backend: Backend) -> Tensor:
    return swapped_cross_entropy(base, novel, labels, targets, BASE_CLASSES, backend=backend).mean()


def dense(base: Tensor, novel: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    logits = torch.cat([base.expand(HEADS, -1, -1, -1), novel], -1)
    is_base, wanted = torch.arange(base.shape[1], device=DEVICE) < len(labels), torch.zeros_like(logits)
    wanted[:, :, is_base, :BASE_CLASSES] = one_hot(labels, BASE_CLASSES).float()
    wanted[:, :, ~is_base, BASE_CLASSES:] = targets
    return dense_swapped_loss(logits.transpose(0, 1), wanted.transpose(0, 1), 0.1)


@scales
@cases()
def test_swapped_cross_entropy(benchmark: Any, case: str, scale: int) -> None:
    if case == "official-style" and has_no_values():
        pytest.skip("its masks need values")
    rows = scale * (BASE_ROWS + NOVEL_ROWS)
    inputs = [
        unit_rows(VIEWS, rows, BASE_CLASSES).requires_grad_(),
        unit_rows(HEADS, VIEWS, rows, CLUSTERS).requires_grad_(),
        torch.randint(BASE_CLASSES, (scale * BASE_ROWS,), device=DEVICE),
        distributions(HEADS, VIEWS, scale * NOVEL_ROWS, CLUSTERS).requires_grad_(),
    ]
    measure_op(benchmark, f"swapped_cross_entropy, {shape_name(scale)}", case, ours, {"official-style": dense}, inputs)
