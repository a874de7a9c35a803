from typing import Any

import pytest
import torch
from torch import Tensor

from bench.baseline import sinkhorn_one
from bench.op_cases import CLUSTERS, HEADS, NOVEL_ROWS, VIEWS, WIDTH, cases, measure_op, scales, unit_rows
from comex_kernels import sinkhorn


def loop(logits: Tensor) -> Tensor:
    return torch.stack([sinkhorn_one(problem) for problem in logits])


def pot(logits: Tensor) -> Tensor:
    """POT's batched solver. It scales the second axis last, so rows and clusters change places."""
    solve = pytest.importorskip("ot.batch").bregman_projection_batch
    with logits.device:  # It makes its marginals on the default device.
        return solve((logits.mT / 0.05).exp(), max_iter=3, tol=0, grad="detach")["T"].mT * logits.shape[1]


@scales
@cases("POT")
def test_sinkhorn(benchmark: Any, case: str, scale: int) -> None:
    logits = unit_rows(2 * HEADS * VIEWS, scale * NOVEL_ROWS, WIDTH) @ unit_rows(CLUSTERS, WIDTH).T
    measure_op(benchmark, "sinkhorn", scale, case, sinkhorn, {"official-style": loop, "POT": pot}, [logits])
