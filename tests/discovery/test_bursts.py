"""Near-duplicates, and the survey of a pile that has them."""

import numpy as np
import pytest
import torch

from comex_fast.discovery import bursts as module
from comex_fast.discovery.bursts import find_bursts
from comex_fast.discovery.survey import survey, survey_bursts
from helpers import blobs

BASE, LABELS = blobs([30] * 3, 1, 128)
PILE, TRUTH = blobs([15, 15, 15, 60, 40, 30], 2, 128)


def repeated(features, times, noise=0.03):
    """Near copies, and the row that each is a copy of."""
    origins = np.repeat(np.arange(len(features)), times)
    jitter = np.random.default_rng(3).normal(size=(len(origins), features.shape[1]))
    return features[origins] + noise * torch.from_numpy(jitter).float(), origins


def same_groups(first, second):
    return np.array_equal(first[:, None] == first, second[:, None] == second)


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("seed", range(3))
def test_bursts_are_found_in_any_order(noise, seed):
    rng = np.random.default_rng(seed)
    base, base_origins = repeated(BASE, rng.integers(1, 4, len(BASE)), noise)
    pile, origins = repeated(PILE, rng.integers(1, 12, len(PILE)), noise)
    order, before = rng.permutation(len(pile)), base.clone()
    found = find_bursts(base, LABELS[base_origins], pile[order], None)
    assert same_groups(found.base, base_origins) and same_groups(found.pile, origins[order])
    assert found.spare == len(base) + len(pile) - len(BASE) - len(PILE) and torch.equal(base, before)


def test_later_blocks_are_searched_too(monkeypatch):
    monkeypatch.setattr(module, "_BLOCK", 12)
    pile, origins = repeated(PILE, 4)
    assert same_groups(find_bursts(BASE, LABELS, pile, None).pile, origins)


def test_a_picture_under_two_labels_stays_two():
    found = find_bursts(torch.cat([BASE, BASE[:1]]), np.append(LABELS, 2), repeated(PILE, 3)[0], None)
    assert len(set(found.base)) == len(BASE) + 1


def test_one_labelled_image_a_class_gives_no_spread_to_judge_by():
    assert find_bursts(BASE[::30], LABELS[::30], repeated(PILE, 3)[0], None).spare == 0


def test_one_burst_is_found_among_lone_images():
    pile, origins = repeated(PILE, [20] + [1] * (len(PILE) - 1))
    found = find_bursts(BASE, LABELS, pile, None)
    assert same_groups(found.pile, origins) and found.spare == 19


def test_enough_bursts_must_remain_for_the_count():
    pile = repeated(PILE[-30:], 5)[0]
    assert [find_bursts(BASE, LABELS, pile, count) is None for count in (None, 3, 4)] == [False, False, True]


@pytest.mark.parametrize("size", [40, 300])
def test_a_large_class_of_very_similar_images_is_no_burst(size):
    features, truth = blobs([15, 15, 15, 60, 40, 30, 1], 2, 128)
    pile, origins = repeated(features, [3] * len(PILE) + [size])
    found = survey_bursts(BASE, LABELS, pile, None, 0, find_bursts(BASE, LABELS, pile, None))
    assert same_groups(found.labels, truth[origins])


def test_bursts_count_once_in_the_survey_and_in_full_in_the_order_of_clusters():
    base, base_origins = repeated(BASE, 2)
    pile, origins = repeated(PILE, np.where(TRUTH == 5, 15, 1))
    labels = LABELS[base_origins]
    assert survey(base, labels, pile, None, 0).novel_classes > 3
    found = survey_bursts(base, labels, pile, None, 0, find_bursts(base, labels, pile, None))
    assert found.novel_classes == 3 and found.labels.tolist() == np.array([0, 1, 2, 4, 5, 3])[TRUTH[origins]].tolist()
