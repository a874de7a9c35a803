from typing import Any

import pytest
import torch
from torch import Tensor

from bench.baseline import sinkhorn_one
from bench.op_cases import CLUSTERS, HEADS, NOVEL_ROWS, VIEWS, WIDTH, cases, measure_op, scales, shape_name, unit_rows
from comex_kernels import sinkhorn


def loop(logits: Tensor) -> Tensor:
    plans = [sinkhorn_one(problem) for problem in logits]
    return torch.stack(plans) if len(plans) > 1 else plans[0][None]


def in_place(logits: Tensor) -> Tensor:
    """The shortest loop there is. It has no shift, so it overflows where logits over epsilon pass 88."""
    plan = (logits / 0.05).exp_()
    for _ in range(3):
        plan /= plan.sum(-2, keepdim=True)
        plan /= plan.sum(-1, keepdim=True)
    return plan


def pot(logits: Tensor) -> Tensor:
    """POT's batched solver. It scales the second axis last, so rows and clusters change places."""
    solve = pytest.importorskip("ot.batch").bregman_projection_batch
    with logits.device:  # It makes its marginals on the default device.
        return solve((logits.mT / 0.05).exp(), max_iter=3, tol=0, grad="detach")["T"].mT * logits.shape[1]


OTHERS = {"in-place loop": in_place, "official-style": loop, "POT": pot}
every_case = cases("official-style", "POT", baseline="in-place loop")


@scales
@every_case
def test_sinkhorn(benchmark: Any, case: str, scale: int) -> None:
    logits = unit_rows(2 * HEADS * VIEWS, scale * NOVEL_ROWS, WIDTH) @ unit_rows(CLUSTERS, WIDTH).T
    measure_op(benchmark, f"sinkhorn, {shape_name(scale)}", case, sinkhorn, OTHERS, [logits])


# SwAV's shapes, DINOv2's, and the stored targets of cifar100-50 at both granularities.
@pytest.mark.parametrize(
    "rows,clusters", [(256, 3000), (4096, 3000), (64, 65_536), (1024, 65_536), (25_000, 50), (25_000, 500)]
)
@every_case
def test_sinkhorn_of_one_large_problem(benchmark: Any, case: str, rows: int, clusters: int) -> None:
    logits = unit_rows(1, rows, WIDTH) @ unit_rows(clusters, WIDTH).T
    measure_op(benchmark, f"sinkhorn, {rows:,} x {clusters:,}", case, sinkhorn, OTHERS, [logits])
