import pytest
import torch
from torch.nn.functional import normalize

from comex_fast.evaluation.kmeans import all_starts_at_once, kmeans_clusters


def inertia(units, clusters):
    return sum(float((units[clusters == own] - units[clusters == own].mean(0)).square().sum()) for own in set(clusters))


@pytest.mark.parametrize("seed", range(3))
def test_a_card_s_k_means_fits_as_well_as_scikit_learn_s(seed):
    torch.manual_seed(seed)
    units = normalize(torch.randn(12, 16)[torch.randint(12, (600,))] + 0.8 * torch.randn(600, 16), dim=-1)
    ours, theirs = all_starts_at_once(units, 12, seed).numpy(), kmeans_clusters(units, 12, seed)
    assert len(set(ours)) == 12 and inertia(units, ours) < 1.01 * inertia(units, theirs)


def test_equal_rows_share_a_cluster():
    assert len(all_starts_at_once(torch.eye(2).repeat(3, 1), 4, 0).unique()) == 2
