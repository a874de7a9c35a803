from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from bench.timed.op_cases import SCALES, VIEWS, cases, cosine_inputs, dtypes, measure_op, scales
from comex_kernels import cosine_logits


def loop(feats: Tensor, prototypes: Tensor) -> Tensor:
    heads = zip(feats, prototypes, strict=True)
    return torch.stack(
        [torch.cat([linear(normalize(view, dim=-1), weight) for view in rows.chunk(VIEWS)]) for rows, weight in heads]
    )


@cases()
@dtypes
@scales
def test_cosine_logits(benchmark: Any, case: str, dtype: torch.dtype, scale: int) -> None:
    inputs = cosine_inputs(scale, dtype)
    measure_op(benchmark, f"cosine_logits, {SCALES[scale]}", case, cosine_logits, {"official-style": loop}, inputs)
