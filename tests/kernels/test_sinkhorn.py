import numpy as np
import pytest
import torch

from comex_kernels import sinkhorn
from kernel_cases import DTYPES, LAYOUTS, assert_close, laid_out, pick, sinkhorn64, sizes


@pytest.fixture
def backend(each_candidate):
    return each_candidate


@pytest.mark.parametrize("seed", range(12))
def test_equals_float64(seed, backend, device):
    rng = np.random.default_rng(seed)
    shape = [*pick(rng, [(), (2,), (2, 1)]), *sizes(rng, 2, largest=50)]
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
def test_where_exp_would_overflow(make, dtype, epsilon, backend, device):
    logits = torch.from_numpy(make(np.random.default_rng(0))).to(device, dtype)
    assert_close(sinkhorn(logits, epsilon, backend=backend), sinkhorn64(logits, epsilon))


@pytest.mark.parametrize("epsilon", [1e-9, 1e-4, 1e6])
def test_rows_sum_to_one_at_any_epsilon(epsilon, backend, device):
    plan = sinkhorn(
        torch.from_numpy(cosines(np.random.default_rng(0))).to(device, torch.float32), epsilon, backend=backend
    )
    assert_close(plan.sum(-1), torch.ones(40, device=device))


def test_columns_follow_the_prior_even_to_zero(backend, device):
    logits = torch.from_numpy(cosines(np.random.default_rng(0))[:, :4]).to(device, torch.float32)
    plan = sinkhorn(logits, 0.5, 20, prior=torch.tensor([5.0, 0, 2, 1], device=device), backend=backend)
    assert_close(plan.sum(0), torch.tensor([25.0, 0, 10, 5], device=device))


@pytest.mark.parametrize("shape", [(2, 40, 130), (5, 270), (270, 3)])
def test_many_blocks(shape, backend, device):
    logits = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, shape)).to(device, torch.float32)
    assert_close(sinkhorn(logits, backend=backend), sinkhorn64(logits))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("shape", [(4096, 3000), (64, 65_536)])
def test_the_shapes_of_swav_and_dinov2(shape, backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    logits = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, shape)).to(device, torch.float32)
    assert_close(sinkhorn(logits, backend=backend), sinkhorn64(logits))


@pytest.mark.parametrize("has_prior", [False, True])
@pytest.mark.parametrize("shape", [(2, 40, 7), (9, 140)])
def test_a_call_goes_on_from_the_scales_of_another(shape, has_prior, backend, device):
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(rng.uniform(2, 4, shape)).to(device, torch.float32)
    prior = torch.from_numpy(rng.uniform(0.1, 9, shape[-1])).to(logits) if has_prior else None
    _, scales = sinkhorn(logits, iters=4, prior=prior, return_scales=True, backend=backend)
    plan, scales = sinkhorn(logits, iters=2, prior=prior, start=scales, return_scales=True, backend=backend)
    assert_close(plan, sinkhorn64(logits, iters=6, prior=prior))
    weights = 0 if prior is None else prior.log()
    assert_close((logits.double() / 0.05 + scales.unsqueeze(-2) + weights).softmax(-1), plan)


def test_a_start_that_starves_a_column_is_worn_off(backend, device):
    logits = torch.from_numpy(cosines(np.random.default_rng(0))).to(device, torch.float32)
    start = torch.tensor([0.0, -150, 0, 0, 0, 0, 0], device=device)
    expected = sinkhorn64((logits.double() / 0.05 + start).log_softmax(-1), 1.0)
    assert_close(sinkhorn(logits, start=start, backend=backend), expected)


def test_thirty_iterations_of_a_tall_problem(backend, device):
    logits = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (200, 2))).to(device, torch.float32)
    assert_close(sinkhorn(logits, iters=30, backend=backend), sinkhorn64(logits, iters=30))


@pytest.mark.parametrize(("shape", "most"), [((128, 150), 1), ((25_000, 50), 61), ((4096, 3000), 61)])
def test_the_launches_of_thirty_iterations(shape, most, kernels, monkeypatch):
    from comex_kernels.fused import sinkhorn_knopp

    launches = []
    monkeypatch.setattr(sinkhorn_knopp, "launch", lambda kernel, *_, **__: launches.append(kernel))
    sinkhorn_knopp.sinkhorn(torch.empty(shape), None, None, 0.05, 30, False)
    assert len(launches) == most


@pytest.mark.parametrize("prior", [None, [1.0, 1e-20, 1e-30, 2.0]])
def test_many_iterations_revive_cells_that_had_underflowed(prior, backend, device):
    """Most rows want one column by a margin of e^120, and the balance must wear that down."""
    logits = torch.eye(4)[[0] * 13 + [1, 2, 3]].to(device) * 6
    prior = None if prior is None else torch.tensor(prior, device=device)
    assert_close(sinkhorn(logits, iters=60, prior=prior, backend=backend), sinkhorn64(logits, iters=60, prior=prior))


def test_masked_logits_get_no_mass(backend, device):
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(np.where(rng.random((40, 7)) < 0.2, -np.inf, cosines(rng))).to(device, torch.float32)
    logits[3] = logits[:, 0] = -torch.inf
    rest = torch.arange(40, device=device) != 3
    expected = torch.zeros_like(logits, dtype=torch.float64)
    expected[rest, 1:] = sinkhorn64(logits[rest, 1:], iters=5)
    assert_close(sinkhorn(logits, iters=5, backend=backend), expected)


@pytest.mark.parametrize("reach", [1.0, 1.25, 1.3, 1.5, 2.5, 5.0])
@pytest.mark.parametrize("shape", [(2**14, 16), (16, 2**14), (3, 300, 300)])
def test_a_large_problem_is_as_exact_with_its_shifts_left_out(shape, reach):
    logits = torch.from_numpy(np.random.default_rng(0).uniform(0.6, 1, shape) * reach).float()
    logits[..., 0, :-1] = logits[..., 1:, -1] = -reach
    assert_close(sinkhorn(logits, backend="torch"), sinkhorn64(logits))


def test_a_tensor_for_epsilon_compiles_once(backend, device):
    logits, graphs = torch.rand(20, 5, device=device), []
    torch.compiler.reset()
    compiled = torch.compile(sinkhorn, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for epsilon in 0.04, 0.07:
        plan = compiled(logits, torch.tensor(epsilon, device=device), backend=backend)
        assert_close(plan, sinkhorn64(logits, epsilon))
    assert len(graphs) == 1 and sinkhorn(logits, torch.tensor(-1.0), backend=backend).isnan().all()


def test_a_nan_is_not_hidden(backend, device):
    logits = torch.rand(20, 5, device=device)
    logits[3, 2] = torch.nan
    assert sinkhorn(logits, backend=backend)[3, 2].isnan()


def test_the_logits_stay_as_they_were(backend, device):
    logits = torch.rand(6, 5, device=device)
    before = logits.clone()
    with torch.autocast(device.type, torch.float16):
        plan = sinkhorn(logits, backend=backend)
    assert torch.equal(logits, before)
    assert_close(plan, sinkhorn64(logits))


def test_takes_no_gradient(backend, device):
    assert not sinkhorn(torch.rand(4, 3, device=device, requires_grad=True), backend=backend).requires_grad
