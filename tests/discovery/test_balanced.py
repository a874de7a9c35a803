import pytest
import torch
from torch.nn.functional import normalize

from comex_fast.discovery.balanced import balanced_cosines, smoothed, without_nuisance
from comex_fast.evaluation.metrics import matched
from comex_kernels import sinkhorn

LABELS = torch.arange(1200) % 12


def kindred_classes():
    """Three families of four overlapping classes, of which one family is much tighter than the others."""
    torch.manual_seed(0)
    families, own = torch.randn(3, 64)[LABELS % 3], torch.randn(12, 64)[LABELS]
    spread = torch.tensor([0.6, 1.5, 1.5])[LABELS % 3, None]
    return normalize(families + spread * (0.5 * own + torch.randn(len(LABELS), 64)), dim=-1)


def accuracy(units, seed=0):
    clusters = sinkhorn(balanced_cosines(units, 12, None, seed), iters=10).argmax(1)
    return matched(clusters.numpy(), LABELS.numpy()) / len(LABELS)


@pytest.mark.parametrize("seed", range(3))
def test_kindred_classes_are_found_from_any_start(seed):
    assert accuracy(smoothed(kindred_classes(), 12), seed) > 0.85


def test_what_varies_within_base_classes_is_ignored():
    novel, pose = kindred_classes(), torch.randn(4, 64)
    base = 0.1 * torch.randn(len(LABELS), 64) + 0.1 * torch.randn(len(LABELS), 4) @ pose
    novel += 0.1 * torch.randn(len(LABELS), 4) @ pose
    assert accuracy(without_nuisance(base, LABELS, novel)) > accuracy(normalize(novel, dim=-1)) + 0.2
