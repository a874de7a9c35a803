from typing import Any

import pytest
import torch
from torch import Tensor

from bench.baselines.baseline import sinkhorn_one
from bench.timed.op_cases import SINKHORN_SHAPES, Op, cases, dtypes, measure_op, sinkhorn_inputs
from comex_kernels import sinkhorn


def loop(logits: Tensor) -> Tensor:
    plans = [sinkhorn_one(problem) for problem in logits]
    return torch.stack(plans) if len(plans) > 1 else plans[0][None]


def in_place(logits: Tensor) -> Tensor:
    """The shortest loop there is. It has no shift, so it overflows where logits over epsilon pass 88."""
    plan = (logits.float() / 0.05).exp_()
    for _ in range(3):
        plan /= plan.sum(-2, keepdim=True)
        plan /= plan.sum(-1, keepdim=True)
    return plan


def pot(logits: Tensor) -> Tensor:
    """POT's batched solver. It scales the second axis last, so rows and clusters change places."""
    solve = pytest.importorskip("ot.batch").bregman_projection_batch
    # It makes its marginals on the default device.
    with logits.device, torch.autocast(logits.device.type, enabled=False):
        return solve((logits.float().mT / 0.05).exp(), max_iter=3, tol=0, grad="detach")["T"].mT * logits.shape[1]


@cases("in-place loop, compiled", "official-style", "POT", baseline="in-place loop")
@dtypes
@pytest.mark.parametrize("shape", SINKHORN_SHAPES)
def test_sinkhorn(benchmark: Any, case: str, dtype: torch.dtype, shape: str) -> None:
    others: dict[str, Op] = {
        "in-place loop": in_place,
        "in-place loop, compiled": torch.compile(in_place, fullgraph=True, dynamic=False),
        "official-style": loop,
        "POT": pot,
    }
    inputs = sinkhorn_inputs(*SINKHORN_SHAPES[shape], dtype=dtype)
    measure_op(benchmark, f"sinkhorn, {shape}", case, sinkhorn, others, inputs)
