import numpy as np
import pytest
import torch

from comex_kernels import sinkhorn
from kernel_cases import DTYPES, LAYOUTS, assert_close, laid_out, pick, sinkhorn64, sizes


@pytest.fixture(params=["whole", "tiled"])
def path(request, backend, monkeypatch):
    """Sends small problems down the path for large ones too."""
    if request.param == "tiled":
        if backend == "torch":
            pytest.skip("the torch version has one path")
        monkeypatch.setattr("comex_kernels.fused.sinkhorn_knopp.WHOLE_CELLS", 0)


@pytest.mark.parametrize("seed", range(12))
def test_equals_float64(seed, backend, path, device):
    rng = np.random.default_rng(seed)
    shape = [*pick(rng, [(), (2,), (2, 2)]), *sizes(rng, 2)]
    logits = laid_out(torch.from_numpy(rng.uniform(-1, 1, shape)), LAYOUTS[seed % 4], DTYPES[seed % 3], device)
    epsilon, iters = pick(rng, [0.05, 0.01, 1.0]), pick(rng, [1, 3, 5])
    prior = pick(rng, [None, shape[-1:], shape[:-2] + shape[-1:]])
    prior = (
        None
        if prior is None
        else laid_out(torch.from_numpy(rng.uniform(0.1, 9, prior)), "sliced", logits.dtype, device)
    )

    plan = sinkhorn(logits, epsilon, iters, prior=prior, backend=backend)

    assert plan.dtype == torch.float32
    assert_close(plan, sinkhorn64(logits, epsilon, iters, prior))


def cosines(rng):
    return rng.uniform(-1, 1, (40, 7))


def with_dead_cluster(rng):
    return np.column_stack([rng.uniform(0.6, 1, (40, 6)), rng.uniform(-1, -0.99, 40)])


def with_lost_row(rng):
    return np.vstack([rng.uniform(0.6, 1, (39, 7)), rng.uniform(-1, -0.99, 7)])


@pytest.mark.parametrize(
    ("make", "dtype", "epsilon"),
    [
        (cosines, torch.float16, 0.05),
        (cosines, torch.float32, 0.01),
        (with_dead_cluster, torch.float32, 0.01),
        (with_lost_row, torch.float32, 0.01),
        (lambda rng: 30 * cosines(rng), torch.float32, 0.05),
        (lambda rng: 30 + cosines(rng), torch.float32, 0.01),
    ],
)
def test_where_exp_would_overflow(make, dtype, epsilon, backend, path, device):
    logits = torch.from_numpy(make(np.random.default_rng(0))).to(device, dtype)
    assert_close(sinkhorn(logits, epsilon, backend=backend), sinkhorn64(logits, epsilon))


@pytest.mark.parametrize("epsilon", [1e-9, 1e-4, 1e6])
def test_rows_sum_to_one_at_any_epsilon(epsilon, backend, path, device):
    plan = sinkhorn(
        torch.from_numpy(cosines(np.random.default_rng(0))).to(device, torch.float32), epsilon, backend=backend
    )
    assert_close(plan.sum(-1), torch.ones(40, device=device))


def test_columns_follow_the_prior_even_to_zero(backend, path, device):
    logits = torch.from_numpy(cosines(np.random.default_rng(0))[:, :4]).to(device, torch.float32)
    plan = sinkhorn(logits, 0.5, 20, prior=torch.tensor([5.0, 0, 2, 1], device=device), backend=backend)
    assert_close(plan.sum(0), torch.tensor([25.0, 0, 10, 5], device=device))


@pytest.mark.parametrize("shape", [(2, 179, 210), (300, 600)])
def test_many_blocks(shape, backend, device):
    logits = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, shape)).to(device, torch.float32)
    assert_close(sinkhorn(logits, backend=backend), sinkhorn64(logits))


@pytest.mark.slow
def test_4096_rows_by_3000_clusters(backend, device):
    logits = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (4096, 3000))).to(device, torch.float32)
    assert_close(sinkhorn(logits, backend=backend), sinkhorn64(logits))


def test_takes_no_gradient(backend, device):
    assert not sinkhorn(torch.rand(4, 3, device=device, requires_grad=True), backend=backend).requires_grad
