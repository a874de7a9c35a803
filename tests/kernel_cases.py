"""Seeded inputs for the kernel tests, and each op in float64, written from the method with dense tensors."""

import torch
from torch.nn.functional import normalize, one_hot

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = ["contiguous", "transposed", "sliced", "expanded"]
# Shares of the largest expected value: a few roundings of the type.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 1.6e-2}


def pick(rng, options):
    return options[rng.integers(len(options))]


def sizes(rng, count, largest=70):
    """Sizes of 1, sizes at a block's edge, and sizes that are no power of two."""
    return [int(pick(rng, [1, 16, 17, *rng.integers(2, largest, 3)])) for _ in range(count)]


def unit_rows(rng, *shape):
    return normalize(torch.from_numpy(rng.normal(size=shape)), dim=-1)


def distributions(rng, *shape):
    return torch.from_numpy(2 * rng.normal(size=shape)).softmax(-1)


def laid_out(values, layout, dtype, device):
    """`values` in another memory layout. The gaps of a sliced one hold NaN."""
    values = values.to(device, dtype)
    if layout == "transposed":
        axes = list(reversed(range(values.ndim)))
        return values.permute(axes).contiguous().permute(axes)
    if layout == "sliced":
        room = values.new_full([2 * size + 1 for size in values.shape], torch.nan)
        return room[(slice(1, None, 2),) * values.ndim].copy_(values)
    return values[:1].expand(values.shape) if layout == "expanded" else values


def assert_close(actual, expected, dtype=torch.float32, scale=None, least_tolerance=0.0):
    assert actual.shape == expected.shape
    scale = max(float(expected.detach().abs().max()), 1e-2) if scale is None else scale
    tolerance = max(TOLERANCE[dtype], least_tolerance)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale)


def assert_same_with_gradients(rng, op, reference, inputs, dtype, gradient_tolerance=0.0):
    """Both take `inputs`; the reference gets them in float64."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    out, expected = op(*leaves), reference(*exact)
    assert out.dtype == torch.float32
    assert_close(out, expected, dtype)
    assert torch.equal(op(*(leaf.detach() for leaf in leaves)), out)

    # An "expanded" gradient has stride 0, as the one from `.sum().backward()` does.
    weights = laid_out(torch.from_numpy(rng.normal(size=out.shape)), pick(rng, LAYOUTS), torch.float32, out.device)
    out.backward(weights)
    expected.backward(weights.double())
    for leaf, twin in zip(leaves, exact, strict=True):
        # With one slot, cluster or dimension, terms of order 1 cancel exactly, and only their rounding is left.
        scale = float(twin.grad.abs().max())
        assert_close(leaf.grad, twin.grad, dtype, scale if scale > 1e-9 else 1.0, gradient_tolerance)


def sinkhorn64(logits, epsilon=0.05, iters=3, prior=None):
    log_plan = logits.double() / epsilon
    for _ in range(iters):
        log_plan = log_plan - log_plan.logsumexp(-2, keepdim=True)
        if prior is not None:
            log_plan = log_plan + prior.double().log()[..., None, :]
        log_plan = log_plan - log_plan.logsumexp(-1, keepdim=True)
    return log_plan.exp()


def aggregate64(feats, queue_feats, queue_targets, temperature=0.1, targets=None, alpha=0.5, sharp=1.0):
    neighbours = (feats.double() @ queue_feats.double().mT / temperature).softmax(-1) @ queue_targets.double()
    if targets is None:
        return neighbours
    powers = (alpha * targets.double() + (1 - alpha) * neighbours) ** (1 / sharp)
    return powers / powers.sum(-1, keepdim=True)


def cosine64(feats, prototypes):
    return normalize(feats.double(), dim=-1) @ prototypes.double().mT


def cross_entropy64(base, novel, labels, targets, num_base, temperature=0.1):
    (heads, target_views, novel_rows, clusters), views = targets.shape, len(base)
    rows, width = len(labels) + novel_rows, num_base + clusters
    logits, dense = base.new_zeros(heads, views, rows, width), base.new_zeros(heads, target_views, rows, width)
    logits[:, :, : base.shape[1], : base.shape[2]] = base
    logits[:, :, -novel.shape[2] :, -novel.shape[3] :] = novel
    dense[:, :, : len(labels)] = one_hot(labels, width)
    dense[:, :, len(labels) :, num_base:] = targets
    log_probabilities = (logits / temperature).log_softmax(-1)
    losses = base.new_zeros(heads, views, rows)
    for view in range(views):
        for other in set(range(target_views)) - {view}:
            losses[:, view] -= (dense[:, other] * log_probabilities[:, view]).sum(-1)
    return losses * views / (target_views * (views - 1))
