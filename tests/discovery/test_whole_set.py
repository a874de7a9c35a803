import pytest
import torch
from torch.nn.functional import normalize, one_hot

from comex_fast.discovery.neighbours import nearest
from comex_fast.discovery.whole_set import EQUAL, UNEQUAL, Clusterer, assigned, neighbours_of, without_nuisance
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
    clusters = sinkhorn(Clusterer(units, 12, seed).cosines(12, EQUAL, None, 3), iters=10).argmax(1)
    return matched(clusters.numpy(), LABELS.numpy()) / len(LABELS)


@pytest.mark.parametrize("seed", range(3))
def test_kindred_classes_are_found_from_any_start(seed):
    assert accuracy(kindred_classes(), seed) > 0.85


def test_what_varies_within_base_classes_is_ignored():
    novel, pose = kindred_classes(), torch.randn(4, 64)
    base = 0.1 * torch.randn(len(LABELS), 64) + 0.1 * torch.randn(len(LABELS), 4) @ pose
    novel += 0.1 * torch.randn(len(LABELS), 4) @ pose
    assert accuracy(without_nuisance(base, LABELS, novel)) > accuracy(normalize(novel, dim=-1)) + 0.2


def test_a_bland_row_is_not_everyone_s_neighbour():
    torch.manual_seed(0)
    units = normalize(torch.randn(2000, 64) + 1, dim=-1)
    units[0] = normalize(units[:50].mean(0) + 0.6 * units[0], dim=0)
    plain, discounted = (own.flatten().bincount() for own in (nearest(units, 20)[1], neighbours_of(units, 2)))
    assert plain[0] > 200 and discounted.max() < 100


def test_votes_move_a_crooked_border_into_the_gap_between_two_classes():
    torch.manual_seed(0)
    labels, points = torch.arange(1000) % 2, torch.randn(1000, 16)
    points[:, 0] += 5 * labels - 2.5
    crooked = one_hot((points[:, 0] + 3 * points[:, 1] > 0).long()).float()
    moved = Clusterer(normalize(points, dim=-1), 2, 0).voted(crooked, EQUAL)
    assert (crooked.argmax(1) == labels).sum() < 820 and (moved.argmax(1) == labels).sum() > 970
    torch.testing.assert_close(moved.sum(1), torch.ones(1000))
    torch.testing.assert_close(moved.sum(0), torch.full((2,), 500.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_good_clusters_outlast_a_start_that_cuts_across_them(order):
    torch.manual_seed(0)
    labels, points = torch.arange(1000) % 2, 0.3 * torch.randn(1000, 8)
    points[:, 0] += 2 * labels - 1
    points[:, 1] *= 5
    good, across = one_hot(labels).float(), one_hot((points[:, 1] > 0).long()).float()
    clusterer = Clusterer(normalize(points, dim=-1), 2, 0)
    assert (clusterer.voted(across, EQUAL).argmax(1) == labels).sum() < 700
    assert (clusterer.best_voted([good, across][::order], EQUAL).argmax(1) == labels).sum() > 980


def test_a_fresh_start_mends_an_early_mistake_and_the_other_clusters_keep_their_numbers():
    torch.manual_seed(0)
    labels = torch.arange(1200) % 6
    centres = torch.eye(32)[:6]
    centres[1] += 2 * centres[0]
    points = normalize(centres, dim=-1)[labels] + 0.05 * torch.randn(1200, 32)
    points[:, 10] += (labels < 2) * (torch.arange(1200) // 6 % 2 - 0.5) * 0.38
    mistaken = torch.where(labels < 2, (points[:, 10] > 0).long(), labels)  # Two kindred classes, cut by their pose.
    clusterer = Clusterer(normalize(points, dim=-1), 6, 0)
    going_on, afresh = (clusterer.cosines(6, EQUAL, one_hot(mistaken).float(), starts).argmax(1) for starts in (0, 8))
    assert matched(going_on.numpy(), labels.numpy()) == 1000 and matched(afresh.numpy(), labels.numpy()) == 1200
    assert torch.equal(afresh[labels >= 2], labels[labels >= 2])


@pytest.mark.parametrize("lead,stays", [(0.001, False), (0.01, True)])
def test_learnt_clusters_stay_only_if_they_are_clearly_better(lead, stays, monkeypatch):
    clusterer, new = Clusterer(kindred_classes(), 12, 0), one_hot(LABELS).float()
    learnt, merits = new.roll(1, 1), iter([0.7, 0.7 + lead])
    monkeypatch.setattr(clusterer, "_merit", lambda _: torch.tensor([12, next(merits)]))
    assert torch.equal(clusterer.best_voted([new], EQUAL, learnt), clusterer.voted(learnt if stays else new, EQUAL))


@pytest.mark.parametrize("classes,axes", [(3, 128), (50, 400), (300, 512)])
def test_more_classes_get_more_axes(classes, axes):
    rows = torch.randn(len(LABELS), 600, generator=torch.Generator().manual_seed(0))
    assert without_nuisance(rows, LABELS, rows, classes).shape == (len(LABELS), axes)


def test_full_balance_is_sinkhorn_s_plan_and_none_is_a_softmax():
    logits = torch.randn(300, 7, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(assigned(logits, 1.0, 50)[0], sinkhorn(logits, 1.0, 50))
    torch.testing.assert_close(assigned(logits, 0.0, 50)[0], logits.softmax(1))


@pytest.mark.parametrize("sizes", [(220, 50, 30), (1400, 600, 300, 140, 60)])
@pytest.mark.parametrize("seed", range(3))
def test_unequal_classes_are_all_found(sizes, seed):
    torch.manual_seed(seed)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    units = normalize(torch.randn(len(sizes), 32)[labels] + 0.6 * torch.randn(len(labels), 32), dim=-1)
    clusterer = Clusterer(units, len(sizes), seed)
    joined = clusterer.joined(sinkhorn(clusterer.cosines(10 * len(sizes), EQUAL, None, 1)), None)
    clusters = clusterer.best_voted([joined], UNEQUAL).argmax(1)
    assert matched(clusters.numpy(), labels.numpy()) == len(labels)
