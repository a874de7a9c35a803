from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

from comex_kernels import swapped_cross_entropy
from helpers import needs_triton
from kernel_cases import (
    DTYPES,
    LAYOUTS,
    assert_close,
    assert_same_with_gradients,
    cross_entropy64,
    distributions,
    laid_out,
    pick,
    sizes,
    unit_rows,
)


def check(rng, backend, device, experts, dimensions, views=2, dtype=torch.float32, reach=1):
    heads, nb, nn, cb, k = dimensions
    if experts == "class":
        shapes = (views, nb + nn, cb), (heads, views, nb + nn, k)
    else:  # When over-clustering, the base-batch expert is narrower than the table.
        shapes = (views, nb, cb + pick(rng, [k, max(1, k // 3)])), (heads, views, nn, cb + k)
    values = [torch.from_numpy(rng.uniform(-reach, reach, shape)) for shape in shapes]
    # Rows that do not sum to 1 show a gradient that assumes they do.
    values.append(1.3 * distributions(rng, heads, 2, nn, k))
    labels = torch.from_numpy(rng.integers(cb, size=2 * nb)).to(device)[::2]
    assert_same_with_gradients(
        rng,
        lambda base, novel, targets: swapped_cross_entropy(base, novel, labels, targets, cb, backend=backend),
        lambda base, novel, targets: cross_entropy64(base, novel, labels, targets, cb),
        [laid_out(tensor, pick(rng, LAYOUTS), dtype, device) for tensor in values],
        dtype,
    )


@pytest.mark.parametrize("experts", ["class", "batch"])
@pytest.mark.parametrize("seed", range(6))
def test_equals_float64(seed, experts, backend, device):
    rng = np.random.default_rng(seed)
    dimensions = pick(rng, [1, 2]), *sizes(rng, 2, largest=20), *sizes(rng, 2)
    check(rng, backend, device, experts, dimensions, pick(rng, [2, 2, 3]), DTYPES[seed % 3])


@pytest.mark.parametrize("experts", ["class", "batch"])
def test_every_axis_of_one_size(experts, backend, device):
    check(np.random.default_rng(0), backend, device, experts, (2, 2, 2, 2, 2))


@pytest.mark.parametrize("experts", ["class", "batch"])
def test_logits_that_are_not_cosines(experts, each_candidate, device):
    check(np.random.default_rng(0), each_candidate, device, experts, (1, 5, 6, 70, 70), reach=30)


@pytest.mark.parametrize("experts", ["class", "batch"])
def test_masked_logits_count_as_very_low_ones(experts, backend, device):
    torch.manual_seed(0)
    shapes = [(2, 5, 4), (2, 2, 5, 3)] if experts == "class" else [(2, 2, 7), (2, 2, 3, 7)]
    base, novel, targets = (torch.rand(shape, device=device) for shape in [*shapes, (2, 2, 3, 3)])
    labels = torch.tensor([0, 2], device=device)
    base[..., 1] = novel[..., -1] = -torch.inf
    targets[..., -1] = 0
    if experts == "class":
        base[:, 3] = -torch.inf  # A whole expert's row.
    leaves = [tensor.requires_grad_() for tensor in (base, novel, targets)]
    exact = [tensor.detach().double().clamp_min(-1e3).requires_grad_() for tensor in leaves]

    losses = swapped_cross_entropy(base, novel, labels, targets, 4, backend=backend)
    expected = cross_entropy64(exact[0], exact[1], labels, exact[2], 4)

    assert_close(losses, expected)
    grads, exact_grads = torch.autograd.grad(losses.sum(), leaves), torch.autograd.grad(expected.sum(), exact)
    exact_grads[2][..., -1] = 0  # A masked class sends its target no gradient.
    for grad, exact_grad in zip(grads, exact_grads, strict=True):
        assert_close(grad, exact_grad)


def test_a_target_on_a_masked_logit_costs_infinity(backend, device):
    base, novel, targets = (torch.rand(shape, device=device) for shape in [(2, 2, 3), (1, 2, 2, 2), (1, 2, 1, 2)])
    base[:, 0, 0] = novel[:, :, 1, 1] = -torch.inf
    losses = swapped_cross_entropy(base, novel, torch.tensor([0], device=device), targets, 3, backend=backend)
    assert losses.isposinf().all()


@needs_triton
def test_the_kernel_marks_a_label_that_is_no_base_class(device):
    base, novel, targets = (torch.rand(shape, device=device) for shape in [(2, 4, 3), (1, 2, 4, 2), (1, 2, 1, 2)])
    losses = swapped_cross_entropy(base, novel, torch.tensor([-1, 2, 3], device=device), targets, 3, backend="triton")
    assert losses[0, 0].isnan().tolist() == [True, False, True, False]


@pytest.mark.parametrize(("base_shape", "width"), [((2, 7, 3), 5), ((2, 0, 3), 8), ((2, 7, 0), 5)])
def test_no_row_needs_a_label(base_shape, width, backend, device):
    rng, labels = np.random.default_rng(0), torch.zeros(0, dtype=torch.long, device=device)
    base = torch.from_numpy(rng.uniform(-1, 1, base_shape)).float().to(device)
    inputs = [own.float().to(device) for own in (unit_rows(rng, 2, 2, 7, width), distributions(rng, 2, 2, 7, 5))]
    assert_same_with_gradients(
        rng,
        lambda novel, targets: swapped_cross_entropy(base, novel, labels, targets, base_shape[2], backend=backend),
        lambda novel, targets: cross_entropy64(base.double(), novel, labels, targets, base_shape[2]),
        inputs,
        torch.float32,
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_swavs_loss_takes_only_logits_and_targets(smoothing, backend, device):
    def reference(logits, targets):
        loss = partial(cross_entropy, reduction="none", label_smoothing=smoothing)
        return torch.stack([loss(logits[0, view] / 0.1, targets[0, 1 - view]) for view in (0, 1)])[None]

    def op(logits, targets):
        return swapped_cross_entropy(None, logits, None, targets, label_smoothing=smoothing, backend=backend)

    rng = np.random.default_rng(0)
    inputs = [own.float().to(device) for own in (unit_rows(rng, 1, 2, 7, 5), distributions(rng, 1, 2, 7, 5))]
    assert_same_with_gradients(rng, op, reference, inputs, torch.float32)


@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize("shapes", [[(7, 3), (7, 5)], [(2, 6), (5, 8)]], ids=["class", "batch"])
def test_stored_targets_are_smoothed_over_their_own_set(shapes, views, backend, device):
    rng, labels = np.random.default_rng(0), torch.tensor([2, 0], device=device)
    targets = distributions(rng, 5, 5).float().to(device)
    wanted = torch.block_diag(0.8 * one_hot(labels, 3) + 0.2 / 3, 0.8 * targets + 0.2 / 5).double()

    def reference(base, novel):
        table = base.new_zeros(2, views, 7, 8)
        table[..., : base.shape[1], : base.shape[2]] = base
        table[..., -novel.shape[2] :, -novel.shape[3] :] = novel
        return -(wanted * (table / 0.1).log_softmax(-1)).sum(-1)

    def op(base, novel):
        return swapped_cross_entropy(base, novel, labels, targets, 3, label_smoothing=0.2, backend=backend)

    inputs = unit_rows(rng, views, *shapes[0]), unit_rows(rng, 2, views, *shapes[1])
    assert_same_with_gradients(rng, op, reference, [own.float().to(device) for own in inputs], torch.float32)
