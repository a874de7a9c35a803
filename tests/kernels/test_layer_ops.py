"""A ResNet's fused layers against torch's own modules in float64."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d, max_pool2d

from comex_fast.training.kernel_check import encoder_faults
from comex_fast.training.op_calls import Call
from comex_kernels import norm_add_relu, norm_relu, norm_relu_pool, stem_convolution
from kernel_cases import DTYPES, LAYOUTS, assert_close, laid_out, pick

OPS = {
    "norm_relu": (lambda x, _, norm, **options: [norm_relu(x, norm, **options)], lambda x, _, norm: norm(x).relu()),
    "norm_add_relu": (norm_add_relu, lambda x, residual, norm: (norm(x) + residual).relu()),
    "norm_relu_pool": (
        lambda x, _, norm, **options: norm_relu_pool(x, norm, **options),
        lambda x, _, norm: max_pool2d(norm(x).relu(), 3, 2, 1),
    ),
}
SHAPES = [(2, 1, 1, 1), (1, 3, 1, 6), (3, 5, 7, 4), (2, 64, 6, 9), (2, 70, 5, 5)]
each_op = pytest.mark.parametrize("name", OPS)


def random_norm(rng, channels, device):
    """Some weights are negative, which turns the order of a window around."""
    norm = nn.BatchNorm2d(channels, momentum=0.3)
    for tensor in norm.weight.data, norm.bias.data, norm.running_mean:
        tensor.copy_(torch.from_numpy(rng.normal(size=channels)))
    return norm.to(device)


def compare(name, x, backend, rng, run=lambda op: op):
    def like(tensor, layout):
        return laid_out(torch.from_numpy(rng.normal(size=tensor.shape)), layout, x.dtype, x.device)

    op, reference = OPS[name]
    norm = random_norm(rng, x.shape[1], x.device)
    exact_norm = copy.deepcopy(norm).double()
    inputs = [x.detach().requires_grad_(), like(x, "sliced").requires_grad_()]
    exact = [tensor.detach().double().contiguous().requires_grad_() for tensor in inputs]
    outs, expected = run(op)(*inputs, norm, backend=backend), reference(*exact, exact_norm)
    grads = [like(out, pick(rng, LAYOUTS)) for out in outs]
    torch.autograd.backward(outs, grads)
    expected.backward(sum(grad.double() for grad in grads))

    for out in outs:
        assert out.dtype == x.dtype
        assert_close(out, expected, x.dtype)
    for ours, theirs in zip([*inputs, *norm.parameters()], [*exact, *exact_norm.parameters()], strict=True):
        if theirs.grad is not None:
            assert_close(ours.grad, theirs.grad, x.dtype, scale=max(float(theirs.grad.abs().max()), 1.0))
    for ours, theirs in zip(norm.buffers(), exact_norm.buffers(), strict=True):
        assert_close(ours, theirs.double())


@each_op
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_values_gradients_and_running_statistics(name, shape, backend, device):
    rng = np.random.default_rng(shape)
    values = torch.from_numpy(rng.normal(1, 2, shape))
    compare(name, laid_out(values, pick(rng, LAYOUTS[:3]), torch.float32, device), backend, rng)


@each_op
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_precision_channels_last(name, dtype, kernels, device):
    """Half-precision torch rounds before it pools, so it may pick other winners than float64. The kernels must not."""
    rng = np.random.default_rng(0)
    x = torch.from_numpy(rng.normal(1, 2, (3, 8, 7, 16))).to(device, dtype).permute(0, 3, 1, 2)
    compare(name, x, kernels, rng)


@each_op
def test_programs_that_sum_several_tiles_and_more_parts_than_one_tile_holds(name, kernels, device, monkeypatch):
    import triton.language as tl

    from comex_kernels.fused import channel_sums

    monkeypatch.setattr(channel_sums, "_PROGRAMS", 5)
    if device.type == "cpu":  # A compiled kernel refuses a changed global.
        monkeypatch.setattr(channel_sums, "_PARTS_AT_ONCE", tl.constexpr(2))
    rng = np.random.default_rng(1)
    compare(name, torch.from_numpy(rng.normal(size=(3, 40, 11, 13))).to(device, torch.float32), kernels, rng)


def test_the_first_of_equal_pixels_takes_the_gradient(backend, device):
    rng = np.random.default_rng(2)
    compare("norm_relu_pool", torch.from_numpy(rng.integers(3, size=(2, 4, 7, 8))).to(device).float(), backend, rng)


def test_the_check_before_training_accepts_pixels_that_equal_their_mean(kernels, device):
    centres = torch.randint(1, 100, (1, 64, 1, 1), generator=torch.Generator().manual_seed(0)) / 8
    x = (centres + torch.tensor([-0.375, 0, 0, 0.375]).view(4, 1, 1, 1)).to(device).requires_grad_()
    call = Call("norm_relu", (x, torch.nn.BatchNorm2d(64).to(device)), {})
    assert encoder_faults({"norm_relu": [call]}) == {}


def test_a_large_mean_costs_the_variance_no_digits(backend, device):
    torch.manual_seed(0)
    x, norm = 1000 + torch.randn(4, 2, 9, 9, device=device), nn.BatchNorm2d(2, momentum=1.0).to(device)
    norm_relu(x, norm, backend=backend)
    torch.testing.assert_close(norm.running_var, x.double().var((0, 2, 3)).float(), rtol=1e-4, atol=0)


@each_op
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_overflow_shows_in_the_result_and_the_gradient(name, backend, device):
    """Loss scaling relies on that to skip a step."""
    torch.manual_seed(0)
    x, norm = torch.randn(2, 2, 4, 4, device=device), nn.BatchNorm2d(2).to(device)
    out = OPS[name][0](x, x, norm, backend=backend)[0]
    out.backward(torch.full_like(out, torch.inf))
    assert not norm.bias.grad.isfinite().any()
    x[0, 0, 1, 1] = torch.nan
    out = OPS[name][0](x, x, norm, backend=backend)[0]
    assert out[:, 0].isnan().all() and out[:, 1].isfinite().all()


@each_op
def test_compiled(name, kernels, device):
    rng = np.random.default_rng(3)
    x = torch.from_numpy(rng.normal(size=(2, 4, 5, 6))).to(device, torch.float32)
    compare(name, x, kernels, rng, lambda op: torch.compile(op, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (9, 14), (12, 7)], ids=str)
def test_the_stem(size, backend, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, *size), (5, 3, 7, 7)]]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    out, expected = stem_convolution(*inputs, backend=backend), conv2d(*exact, stride=2, padding=3)
    assert_close(out, expected)
    grad = torch.randn_like(out)
    pairs = zip(
        torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, exact, grad.double()), strict=True
    )
    for ours, theirs in pairs:
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, norm: norm_relu(x, norm.eval()), "in training mode"),
        (lambda x, norm: norm_relu(x, nn.SyncBatchNorm(3)), "must be an nn.BatchNorm2d"),
        (lambda x, norm: norm_relu(x[:, :2], norm), r"must be \[N, 3, H, W\]"),
        (lambda x, norm: norm_relu_pool(x[:1, :, :1, :1], norm), "more than one pixel"),
        (lambda x, norm: norm_add_relu(x, x[:1], norm), "residual must have the shape"),
        (lambda x, norm: stem_convolution(x, x), r"weight \[C, 3, 7, 7\]"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(ValueError, match=words):
        call(torch.ones(2, 3, 4, 4), nn.BatchNorm2d(3))
