"""Whitening, and the start from a neighbour graph."""

import pytest
import torch
from test_objective import DIM, build

from comex_fast.discovery.neighbours import graph_neighbours
from comex_fast.discovery.spectral import graph_clusters
from comex_fast.discovery.whitening import Whitening
from comex_fast.evaluation.metrics import matched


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
