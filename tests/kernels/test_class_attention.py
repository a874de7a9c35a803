import numpy as np
import pytest
import torch

from comex_kernels import class_attention
from kernel_cases import DTYPES, LAYOUTS, assert_close, assert_same_with_gradients, laid_out, pick, sizes


def attention64(queries, tokens, rows):
    own = tokens.double()[rows]
    return (queries.double() @ own.mT).softmax(-1) @ own


@pytest.mark.parametrize("seed", range(9))
def test_equals_float64(seed, backend, device):
    rng = np.random.default_rng(seed)
    (heads, count, width), dtype = sizes(rng, 3), pick(rng, DTYPES)
    tokens = laid_out(torch.from_numpy(rng.normal(size=(5, count, width))), LAYOUTS[seed % 4], DTYPES[seed % 3], device)
    queries = laid_out(
        torch.from_numpy(rng.normal(size=(3, heads, width)) / width**0.5), pick(rng, LAYOUTS), dtype, device
    )
    rows = torch.tensor([4, 9, -5, 9, 4], dtype=pick(rng, [torch.int32, torch.int64]), device=device)[::2]
    assert_same_with_gradients(
        rng,
        lambda own: class_attention(own, tokens, rows, backend),
        lambda own: attention64(own, tokens, rows),
        [queries],
        dtype,
    )


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_half_tokens_lose_nothing_of_a_tiny_or_a_scaled_gradient(scale, backend, device):
    torch.manual_seed(0)
    tokens, rows = torch.randn(2, 40, 48, device=device).half().requires_grad_(), torch.tensor([1, 0], device=device)
    queries, grad = (
        torch.randn(2, 3, 48, device=device, requires_grad=True),
        scale * torch.randn(2, 3, 48, device=device),
    )
    class_attention(queries, tokens, rows, backend).backward(grad)
    (expected,) = torch.autograd.grad(attention64(queries, tokens, rows), queries, grad.double())
    assert_close(queries.grad / scale, expected / scale)
    assert tokens.grad is None


def test_the_kernel_gives_nan_for_a_row_beyond_the_store(kernels, device):
    ones = torch.ones(2, 3, 4, device=device)
    out = class_attention(ones, ones, torch.tensor([2, 1], device=device), kernels)
    assert out[0].isnan().all() and torch.allclose(out[1], ones[1])
