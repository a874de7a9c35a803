"""IIC's terms and BYOP's prior."""

import pytest
import torch
from test_objective import DIM, build
from torch.distributions import Categorical, kl_divergence

from comex_fast.discovery.neighbours import graph_neighbours
from comex_fast.discovery.spectral import graph_clusters
from comex_fast.discovery.whitening import Whitening
from comex_fast.evaluation.metrics import matched
from comex_fast.method.divergences import between_sets, between_views
from comex_fast.method.prior import ClassPrior


def symmetric_kl(first, second):
    p, q = Categorical(logits=first), Categorical(logits=second)
    return (kl_divergence(p, q) + kl_divergence(q, p)) / 2


def test_the_divergences_equal_their_definitions():
    torch.manual_seed(0)
    base, novel = 3 * torch.randn(3, 2, 4, 6), 3 * torch.randn(3, 2, 5, 6)
    torch.testing.assert_close(between_sets(base, novel), symmetric_kl(base[:, :, :, None], novel[:, :, None]).mean())
    torch.testing.assert_close(between_views(novel), symmetric_kl(novel[:, 0], novel[:, 1]).mean() / 6)


def test_iic_rewards_distance_between_sets_and_penalises_it_between_views():
    features, labels = torch.randn(2, 9, DIM), torch.randint(3, (4,))
    plain, apart, together = (
        build(**settings)[0](features, labels).loss
        for settings in ({}, {"inter_class_weight": 1}, {"intra_class_weight": 1})
    )
    assert apart < plain < together


def test_the_prior_stays_even_and_then_follows_the_clusters_sizes():
    prior = ClassPrior(1, 3, even_steps=5)
    logits = torch.eye(3)[[1] * 6 + [2] * 3 + [0]].view(1, 1, 10, 3)
    shares = [prior(logits).flatten().tolist() for _ in range(700)]
    assert shares[4] == pytest.approx([1 / 3] * 3) and shares[5] != pytest.approx([1 / 3] * 3)
    assert shares[-1] == pytest.approx([0.1, 0.6, 0.3], abs=1e-3)


def test_the_prior_shapes_the_targets():
    objective, _ = build(class_prior=True, queue_size=0, sinkhorn_epsilon=1.0)
    objective.prior.by_rank.copy_(torch.tensor([0.1, 0.1, 0.2, 0.6]))
    targets, over_clustered = objective(torch.randn(2, 24, DIM), torch.randint(3, (4,))).targets
    assert targets[0, 0].mean(0).sort().values.tolist() == pytest.approx([0.1, 0.1, 0.2, 0.6], abs=1e-3)
    assert over_clustered[0, 0].mean(0).tolist() == pytest.approx([1 / 12] * 12, abs=1e-3)


def test_whitening_damps_what_varies_within_the_base_classes():
    torch.manual_seed(0)
    labels, whitening = torch.arange(400) % 2, Whitening(3)
    base = torch.stack([torch.full((400,), 50.0), labels + 0.1 * torch.randn(400), 5 * torch.randn(400)], 1)
    whitening.fit(base, labels, base)
    assert whitening(base).mean(0).abs().max() < 1e-3
    assert float(whitening.matrix[1, 1] / whitening.matrix[2, 2]) == pytest.approx(
        2, rel=0.05
    )  # (1/2 + 1/6) / (1/6) = 2 ** 2

    whitening.fit(base[:2], labels[:2], base)  # One image a class shows no variation.
    torch.testing.assert_close(whitening.matrix, 6**0.5 * torch.eye(3))


def blobs(rows):
    torch.manual_seed(0)
    labels = torch.arange(rows) % 4
    return torch.randn(4, DIM)[labels] + 0.2 * torch.randn(rows, DIM), labels


def test_neighbours_stay_within_half_a_class():
    features, labels = blobs(24)
    found = graph_neighbours(features, 10, classes=4)
    assert found[:, 0].tolist() == list(range(24))
    assert labels[found].tolist() == [[label] * 3 for label in labels.tolist()]


def test_every_head_starts_from_the_graphs_clusters():
    (objective, _), (features, labels) = build(hidden_dim=64, proj_dim=32), blobs(200)
    experts = objective.experts
    experts.start_from(features, graph_clusters(features, experts.clusters, experts.num_heads, seed=0))
    class_experts, batch_experts = experts(features[None], objective.ops)[0][0]
    for logits in (*class_experts.novel[:, 0], *batch_experts.novel[:, 0, :, 3:]):
        assert matched(logits.argmax(1).numpy(), labels.numpy()) == 200


def test_fewer_rows_than_clusters_leave_unit_prototypes():
    (objective, _), (features, _) = build(), blobs(3)
    objective.experts.start_from(features, graph_clusters(features, objective.experts.clusters, 2, seed=0))
    for prototypes in objective.experts.novel:
        torch.testing.assert_close(prototypes.norm(dim=-1), torch.ones(prototypes.shape[:2]))
