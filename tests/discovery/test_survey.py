"""Communities, and the survey of a pile."""

import itertools

import numpy as np
import pytest
import torch
from scipy import sparse

from comex_fast.discovery.communities import FREE, communities
from comex_fast.discovery.survey import labelled_sample, survey
from helpers import blobs


def modularity(weights, groups):
    chance = np.outer(weights.sum(1), weights.sum(1)) / weights.sum()
    return ((weights - chance) * (groups[:, None] == groups)).sum() / weights.sum()


@pytest.mark.parametrize("seed", range(5))
def test_given_nodes_stay_and_no_single_move_gains(seed):
    rng = np.random.default_rng(seed)
    weights = np.triu(rng.random((20, 20)) * (rng.random((20, 20)) < 0.3), 1)
    weights, given = weights + weights.T, np.array([1, 0, 1, 2] + [FREE] * 16)
    groups = communities(sparse.csr_array(weights), given, weights.sum(1) / weights.sum() ** 0.5, rng)
    assert groups[:4].tolist() == [1, 0, 1, 2]
    for node, group in itertools.product(range(4, 20), set(groups)):
        moved = np.where(np.arange(20) == node, group, groups)
        assert modularity(weights, moved) <= modularity(weights, groups) + 0.005


@pytest.mark.parametrize(
    ("labelled", "sizes"), [(40, [20, 0, 20, 300, 60, 25]), (5, [2, 3, 0, 25, 12, 8]), (10, [30, 30, 30])], ids=str
)
def test_known_images_get_their_class_and_unequal_novel_ones_stay_whole(labelled, sizes):
    (base, base_labels), (pile, truth) = blobs([labelled] * 3, 1), blobs(sizes, 2)
    found = survey(base, base_labels, pile, None, 0)
    assert found.labels.tolist() == truth.tolist() and found.novel_classes == len(sizes) - 3


@pytest.mark.parametrize("count", [1, 3, 12, 120])
def test_a_given_count_is_kept(count):
    (base, base_labels), (pile, _) = blobs([20] * 2, 1), blobs([10, 10, 50, 30, 20], 2)
    found = survey(base, base_labels, pile, count, 0)
    sizes = np.bincount(found.labels)[2:]
    assert found.novel_classes == len(sizes) == count and sizes.min() > 0 and (np.diff(sizes) <= 0).all()


def test_a_class_with_one_labelled_image_and_none_in_the_pile():
    (base, base_labels), (pile, truth) = blobs([100, 100, 1], 1), blobs([50, 50, 0, 400, 200], 2)
    assert survey(base, base_labels, pile, None, 0).labels.tolist() == truth.tolist()


def test_a_large_labelled_set_is_sampled_and_keeps_every_class(monkeypatch):
    monkeypatch.setattr("comex_fast.discovery.survey._MOST_LABELLED", 60)
    (base, base_labels), (pile, truth) = blobs([300, 300, 1], 1), blobs([20, 20, 0, 40], 2)
    sample = labelled_sample(base_labels, 0)
    assert len(sample) <= 60 + 3 and set(base_labels[sample]) == {0, 1, 2}
    assert survey(base[sample], base_labels[sample], pile, None, 0).labels.tolist() == truth.tolist()


def test_equal_images():
    found = survey(torch.ones(6, 8), np.array([0, 0, 0, 1, 1, 1]), torch.ones(30, 8), None, 0)
    assert len(found.labels) == 30 and found.labels.min() >= 0
