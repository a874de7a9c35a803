"""The objective at sizes that the recordings do not have, against the benchmark's loop-by-loop baseline."""

import pytest
import torch
from torch.nn.functional import normalize

from bench.baselines.baseline import BaselineHeads
from comex_fast import Config
from comex_fast.methods.batch import Rows
from comex_fast.methods.comex import ComEx
from comex_fast.methods.experts import Experts
from comex_fast.methods.method import Setup
from comex_fast.methods.official_names import expert_tensors
from comex_fast.methods.ops import Ops
from comex_fast.methods.pretraining import Pretraining
from comex_fast.methods.queue import Queue
from helpers import needs_triton
from op_counter import OpCounter

DIM = 12


def build(cb=3, cn=4, backend="torch", **settings):
    torch.manual_seed(0)
    defaults = {"hidden_dim": 10, "proj_dim": 6, "num_heads": 2, "queue_size": 12}
    config = Config().with_settings(num_base_classes=cb, num_novel_classes=cn, **defaults | settings)
    return ComEx(Setup(config, Experts(DIM, cb, cn, config.architecture), Ops.on(backend))), config


def outcome_of(method, features, labels):
    return method(features, Rows(labels, *[labels[:0]] * 3))


@pytest.mark.parametrize(
    ("cb", "cn", "heads", "base_rows", "novel_rows"),
    [(3, 4, 2, 5, 7), (4, 4, 4, 4, 4), (2, 2, 2, 2, 2), (1, 1, 1, 1, 5), (6, 50, 1, 8, 8)],
    ids=["ordinary", "rows, classes and heads all 4", "all 2, as the views are", "ones", "batch 16, 50 clusters"],
)
def test_equals_the_baseline(cb, cn, heads, base_rows, novel_rows):
    objective, config = build(cb, cn, num_heads=heads, queue_size=novel_rows + 2)
    baseline = BaselineHeads(DIM, config)
    assert not baseline.load_state_dict(expert_tensors(objective.experts), strict=False).unexpected_keys
    for _ in range(3):
        features, labels = (
            torch.randn(2, base_rows + novel_rows, DIM, requires_grad=True),
            torch.randint(cb, (base_rows,)),
        )
        ours, theirs = (
            outcome_of(objective, features, labels).loss,
            baseline(list(features), torch.cat([labels, torch.full((novel_rows,), cb)])),
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
        torch.testing.assert_close(*(torch.autograd.grad(loss, features) for loss in (ours, theirs)), rtol=0, atol=1e-4)
    for name, tensor in expert_tensors(objective.experts).items():  # The running statistics have moved.
        torch.testing.assert_close(tensor, baseline.state_dict()[name])


def test_batch_experts_alone_take_targets_from_the_novel_batch_expert():
    objective, _ = build(class_experts=False, queue_size=0)
    features, labels = torch.randn(2, 9, DIM), torch.randint(3, (4,))
    outcome = outcome_of(objective, features, labels)
    granularities, _ = objective.experts(features, objective.ops)
    for targets, logits in zip(outcome.targets, granularities, strict=True):
        assert logits.class_experts is None
        torch.testing.assert_close(targets, objective.ops.sinkhorn(logits.batch_experts.novel[:, :, 4:, 3:]))
    outcome.loss.backward()
    with_gradient = {parameter for parameter in objective.parameters() if parameter.grad is not None}
    assert with_gradient == set(objective.trained_parameters())


def test_each_head_has_its_own_loss():
    objective, _ = build(num_heads=3, queue_size=0)
    features, labels = torch.randn(2, 9, DIM), torch.randint(3, (4,))
    before = outcome_of(objective, features, labels).head_losses
    objective.experts.novel[0].data[1].neg_()
    assert (outcome_of(objective, features, labels).head_losses != before).tolist() == [False, True, False]


def test_small_crops_predict_but_give_no_targets():
    objective, _ = build(queue_size=0)
    features, labels = torch.randn(4, 9, DIM, requires_grad=True), torch.randint(3, (4,))
    outcome = outcome_of(objective, features, labels)
    torch.testing.assert_close(outcome.targets, outcome_of(objective, features[:2], labels).targets)
    assert torch.autograd.grad(outcome.loss, features)[0][2:].ne(0).all()


def test_pretraining_is_cross_entropy_of_cosines_over_both_views():
    objective, _ = build()
    features, labels = torch.randn(2, 5, DIM), torch.randint(3, (5,))
    log_probabilities = (normalize(features, dim=-1) @ objective.experts.base_class.T / 0.1).log_softmax(-1)
    loss = outcome_of(Pretraining(objective.setup), features, labels).loss
    torch.testing.assert_close(loss, -log_probabilities[:, range(5), labels].mean())


@pytest.mark.parametrize(
    ("size", "full", "held"),
    [(2, [True] * 3, [7, 8]), (5, [False, True, True], [4, 5, 6, 7, 8]), (9, [False, False, True], range(9))],
)
def test_the_queue_holds_the_latest_rows(size, full, held):
    queue = Queue(1, 1, size, 1, (1, 1))
    batches = torch.arange(9.0).view(3, 1, 1, 3, 1)
    assert [bool(queue.push(torch.stack([batch, batch]), [-batch, 2 * batch])) for batch in batches] == full
    assert sorted(queue.feats[1].flatten().tolist()) == list(held)
    assert torch.equal(queue.targets[0], -queue.feats[0]) and torch.equal(queue.targets[1], 2 * queue.feats[1])


@needs_triton
def test_the_triton_step_asks_little_of_the_device(monkeypatch, device):
    import kernel_guards
    from comex_kernels.fused import tile_table

    launches = []
    for module in kernel_guards.KERNEL_MODULES:
        monkeypatch.setattr(module, "launch", lambda kernel, *args, **options: launches.append(kernel.fn.__module__))
    totals = []
    for heads in (2, 8):  # One head has no gradients to sum.
        objective, _ = build(50, 50, "triton", num_heads=heads, queue_size=500)
        features = torch.randn(2, 256, DIM, device=device, requires_grad=True)
        labels = torch.randint(50, (128,), device=device)
        objective.to(device)
        launches.clear()
        with OpCounter() as counter, tile_table.pinned(0):
            objective.experts.normalise_prototypes()
            outcome_of(objective, features, labels).loss.backward()
        assert counter.waits == 0
        assert launches.count("comex_kernels.fused.sinkhorn_kernels") == 2
        totals.append(counter.work.total() + len(launches))
    assert totals[0] == totals[1] <= 150
