from functools import partial

import numpy as np
import pytest
import torch

from comex_kernels import pack_queue, queue_aggregate
from kernel_cases import (
    DTYPES,
    LAYOUTS,
    aggregate64,
    assert_close,
    assert_same_with_gradients,
    distributions,
    laid_out,
    pick,
    sizes,
    unit_rows,
)


def make(rng, device, leading=(), shape=(5, 9, 8, 3), dtype=torch.float32, layouts=("contiguous",)):
    n, q, d, k = shape
    values = [unit_rows(rng, *leading, rows, d) for rows in (n, q)] + [
        distributions(rng, *leading, rows, k) for rows in (q, n)
    ]
    return [laid_out(tensor, pick(rng, layouts), dtype, device) for tensor in values]


def check(rng, tensors, backend, temperature=0.1, **mixing):
    feats, queue_feats, queue_targets, own = tensors
    arguments = {"queue_feats": queue_feats, "queue_targets": queue_targets, "temperature": temperature}
    arguments |= mixing | ({"targets": own} if mixing else {})
    op = partial(queue_aggregate, **arguments, backend=backend)
    # The kernels' products keep 16 bits, and the gradient subtracts nearly equal ones.
    tolerance = 1e-4 if backend == "triton" else 0.0
    assert_same_with_gradients(rng, op, partial(aggregate64, **arguments), [feats], feats.dtype, tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_equals_float64(seed, backend, device):
    rng = np.random.default_rng(seed)
    tensors = make(rng, device, pick(rng, [(), (2,), (2, 1)]), sizes(rng, 4), DTYPES[seed % 3], LAYOUTS)
    mixing = {"alpha": pick(rng, [0.0, 0.3, 0.5]), "sharp": pick(rng, [0.25, 0.5, 1.0])} if seed % 2 else {}
    check(rng, tensors, backend, pick(rng, [0.1, 0.5]), **mixing)


@pytest.mark.parametrize(("alpha", "sharp"), [(0.0, 0.25), (0.2, 1.0), (0.8, 0.5), (1.0, 0.5)])
def test_mixing_and_sharpening(alpha, sharp, backend, device):
    rng = np.random.default_rng(0)
    check(rng, make(rng, device), backend, alpha=alpha, sharp=sharp)


@pytest.mark.parametrize("shape", [(66, 70, 20, 100), (3, 9, 130, 170)], ids=["held", "too wide to hold"])
def test_many_blocks_along_every_axis(shape, each_candidate, device):
    rng = np.random.default_rng(0)
    check(rng, make(rng, device, shape=shape), each_candidate, alpha=0.5, sharp=0.5)


def test_a_packed_queue_is_read_in_place_of_the_queue(kernels, device):
    feats, queue_feats, queue_targets, _ = make(np.random.default_rng(0), device, (2,), layouts=["sliced"])
    for packer in kernels, "torch":
        packed = pack_queue(queue_feats, queue_targets, backend=packer)
        out = queue_aggregate(feats, 0 * queue_feats, 0 * queue_targets, packed=packed, backend=kernels)
        assert_close(out, aggregate64(feats, queue_feats, queue_targets))
    shared = queue_aggregate(feats, queue_feats[0], queue_targets[0], packed=packed[0], backend=kernels)
    assert_close(shared, aggregate64(feats, queue_feats[0], queue_targets[0]))
    with pytest.raises(ValueError, match="as pack_queue gives it"):
        queue_aggregate(feats, queue_feats, queue_targets, packed=packed[:, 1:])


def test_one_queue_serves_many_problems(backend, device):
    rng = np.random.default_rng(0)
    feats, queue_feats, queue_targets, own = make(rng, device, (3,))
    check(rng, [feats, queue_feats[0], queue_targets[0], own], backend, alpha=0.5, sharp=0.5)


def test_similarities_that_would_overflow_exp(backend, device):
    feats, queue_feats, queue_targets, _ = make(np.random.default_rng(0), device)
    assert_close(
        queue_aggregate(30 * feats, queue_feats, queue_targets, backend=backend),
        aggregate64(30 * feats, queue_feats, queue_targets),
    )


def test_clusters_with_no_mass_keep_the_gradient_finite(backend, device):
    rng = np.random.default_rng(0)
    feats, queue_feats, queue_targets, own = make(rng, device)
    queue_targets[:, 0] = own[:, 0] = 0
    check(rng, [feats, queue_feats, queue_targets, own], backend, alpha=0.5, sharp=0.5)


@pytest.mark.parametrize("ready", [False, True])
def test_ready_decides_on_the_device(ready, backend, device):
    feats, queue_feats, queue_targets, own = make(np.random.default_rng(0), device)
    mixing = {"targets": own, "sharp": 0.5}
    flag = torch.tensor(ready, device=device)
    out = queue_aggregate(feats.requires_grad_(), queue_feats, queue_targets, **mixing, ready=flag, backend=backend)
    out[:, 0].sum().backward()
    assert_close(out, aggregate64(feats, queue_feats, queue_targets, **mixing) if ready else own)
    assert bool(feats.grad.any()) == ready


def test_the_queue_is_a_constant(backend, device):
    feats, queue_feats, queue_targets, own = (
        tensor.requires_grad_() for tensor in make(np.random.default_rng(0), device)
    )
    queue_aggregate(feats, queue_feats, queue_targets, targets=own, backend=backend).sum().backward()
    assert (queue_feats.grad, queue_targets.grad, own.grad) == (None, None, None)
