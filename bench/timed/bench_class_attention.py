"""One step's views of DINOv2-small at 112 px and of ViT-B/14 at 224 px, from a store eight times as large."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from bench.timed.measure import DEVICE
from bench.timed.op_cases import cases, dtypes, measure_op, unit_rows
from comex_kernels import class_attention

VIEWS = 256


def attention(queries: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
    """In float32, unless autocast lowers it. The heads are the queries of one attention over shared keys."""
    own = tokens[rows].float()[:, None]
    return scaled_dot_product_attention(queries[:, None], own, own, scale=1)[:, 0]


@cases(baseline="SDPA")
@dtypes
@pytest.mark.parametrize("heads,count,width", [(6, 65, 384), (12, 257, 768)])
def test_class_attention(benchmark: Any, case: str, dtype: torch.dtype, heads: int, count: int, width: int) -> None:
    tokens = torch.randn(VIEWS, count, width, device=DEVICE).half().repeat(8, 1, 1)
    inputs = [
        unit_rows(VIEWS, heads, width).to(dtype).requires_grad_(),
        tokens,
        torch.randperm(len(tokens), device=DEVICE)[:VIEWS],
    ]
    group, read = f"class_attention, {count} x {width}", 2 * tokens[:VIEWS].nbytes
    measure_op(benchmark, group, case, class_attention, {"SDPA": attention}, inputs, read - tokens.nbytes)
