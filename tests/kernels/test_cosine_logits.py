from functools import partial

import numpy as np
import pytest
import torch

from comex_kernels import cosine_logits
from kernel_cases import (
    DTYPES,
    LAYOUTS,
    assert_close,
    assert_same_with_gradients,
    cosine64,
    laid_out,
    pick,
    sizes,
    unit_rows,
)


@pytest.mark.parametrize("seed", range(15))
def test_equals_float64(seed, backend, device):
    rng = np.random.default_rng(seed)
    (n, c, d), dtype = sizes(rng, 3, largest=140), DTYPES[seed % 3]
    feat_axes, prototype_axes = [((), ()), ((2,), (2,)), ((2,), ()), ((), (2,)), ((2, 1), (2,))][seed % 5]
    lengths = torch.from_numpy(rng.uniform(0.5, 3, (n, 1)))
    feats = laid_out(lengths * unit_rows(rng, *feat_axes, n, d), pick(rng, LAYOUTS), dtype, device)
    # Autocast gives half-precision features and float32 prototypes.
    prototypes = laid_out(
        1.5 * unit_rows(rng, *prototype_axes, c, d), pick(rng, LAYOUTS), pick(rng, [dtype, torch.float32]), device
    )
    assert_same_with_gradients(rng, partial(cosine_logits, backend=backend), cosine64, [feats, prototypes], dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_blocks_along_every_axis(dtype, each_candidate, device):
    rng = np.random.default_rng(0)
    feats, prototypes = unit_rows(rng, 2, 70, 80).to(device, dtype), unit_rows(rng, 2, 75, 80).to(device, torch.float32)
    op = partial(cosine_logits, backend=each_candidate)
    assert_same_with_gradients(rng, op, cosine64, [feats, prototypes], dtype)
    # Features in bfloat16 must not round the prototypes to their own precision.
    assert_close(op(feats, prototypes), cosine64(feats, prototypes), scale=1.0)


@pytest.mark.parametrize("length", [0, 5e-13])
def test_a_row_below_the_norms_floor(length, backend, device):
    rng = np.random.default_rng(0)
    feats, prototypes = (unit_rows(rng, rows, 8).to(device, torch.float32) for rows in (4, 3))
    feats[1] *= length
    assert_same_with_gradients(
        rng, partial(cosine_logits, backend=backend), cosine64, [feats, prototypes], torch.float32
    )


def test_fp16_features_whose_squares_overflow(backend, device):
    rng = np.random.default_rng(0)
    feats, prototypes = (
        (2e4 * unit_rows(rng, 5, 32)).to(device, torch.float16),
        unit_rows(rng, 3, 32).to(device, torch.float16),
    )
    assert_close(cosine_logits(feats, prototypes, backend=backend), cosine64(feats, prototypes), torch.float16)


def test_autocast_changes_nothing(backend, device):
    feats, prototypes = torch.randn(5, 32, device=device), torch.randn(3, 32, device=device)
    with torch.autocast(device.type, torch.float16):
        logits = cosine_logits(feats, prototypes, backend=backend)
    assert torch.equal(logits, cosine_logits(feats, prototypes, backend=backend))


@pytest.mark.parametrize(("rows", "classes"), [(300, 5), (5, 600)])
def test_gradients_that_are_summed_in_parts(rows, classes, backend, device):
    rng = np.random.default_rng(0)
    inputs = [unit_rows(rng, 2, count, 20).to(device, torch.float32) for count in (rows, classes)]
    assert_same_with_gradients(rng, partial(cosine_logits, backend=backend), cosine64, inputs, torch.float32)
