from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from bench.op_cases import (
    BASE_CLASSES,
    BASE_ROWS,
    CLUSTERS,
    HEADS,
    NOVEL_ROWS,
    VIEWS,
    WIDTH,
    cases,
    measure_op,
    scales,
    shape_name,
    unit_rows,
)
from comex_kernels import cosine_logits


def loop(feats: Tensor, prototypes: Tensor) -> Tensor:
    heads = zip(feats, prototypes, strict=True)
    return torch.stack(
        [torch.cat([linear(normalize(view, dim=-1), weight) for view in rows.chunk(VIEWS)]) for rows, weight in heads]
    )


@scales
@cases()
def test_cosine_logits(benchmark: Any, case: str, scale: int) -> None:
    feats = 3 * unit_rows(HEADS, VIEWS * scale * (BASE_ROWS + NOVEL_ROWS), WIDTH)
    inputs = [feats.requires_grad_(), unit_rows(HEADS, BASE_CLASSES + CLUSTERS, WIDTH).requires_grad_()]
    measure_op(benchmark, f"cosine_logits, {shape_name(scale)}", case, cosine_logits, {"official-style": loop}, inputs)
