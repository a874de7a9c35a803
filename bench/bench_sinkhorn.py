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


def pot(logits: Tensor) -> Tensor:
    """POT's batched solver. It scales the second axis last, so rows and clusters change places."""
    solve = pytest.importorskip("ot.batch").bregman_projection_batch
    with logits.device:  # It makes its marginals on the default device.
        return solve((logits.mT / 0.05).exp(), max_iter=3, tol=0, grad="detach")["T"].mT * logits.shape[1]


@scales
@cases("POT")
def test_sinkhorn(benchmark: Any, case: str, scale: int) -> None:
    logits = unit_rows(2 * HEADS * VIEWS, scale * NOVEL_ROWS, WIDTH) @ unit_rows(CLUSTERS, WIDTH).T
    measure_op(
        benchmark, f"sinkhorn, {shape_name(scale)}", case, sinkhorn, {"official-style": loop, "POT": pot}, [logits]
    )


@pytest.mark.parametrize("rows,clusters", [(256, 3000), (4096, 3000), (64, 65_536), (1024, 65_536)])
@cases("POT")
def test_sinkhorn_of_swav_and_dinov2(benchmark: Any, case: str, rows: int, clusters: int) -> None:
    logits = unit_rows(1, rows, WIDTH) @ unit_rows(clusters, WIDTH).T
    group = f"sinkhorn, {rows:,} x {clusters:,}"
    measure_op(benchmark, group, case, sinkhorn, {"official-style": loop, "POT": pot}, [logits])
