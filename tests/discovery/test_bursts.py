"""Near-duplicates, and the survey of a pile that has them."""

import numpy as np
import pytest
import torch

from comex_fast.discovery.bursts import find_bursts
from comex_fast.discovery.survey import survey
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


def bursts_of(base, labels, pile, count=None):
    return np.split(find_bursts(torch.cat([base, pile]), np.append(labels, [-1] * len(pile)), count), [len(base)])


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("seed", range(3))
def test_bursts_are_found_in_any_order(noise, seed):
    rng = np.random.default_rng(seed)
    base, base_origins = repeated(BASE, rng.integers(1, 4, len(BASE)), noise)
    pile, origins = repeated(PILE, rng.integers(1, 12, len(PILE)), noise)
    order = rng.permutation(len(pile))
    of_base, of_pile = bursts_of(base, LABELS[base_origins], pile[order])
    assert same_groups(of_base, base_origins) and same_groups(of_pile, origins[order])


def test_bursts_are_found_across_the_cells_of_a_large_set(monkeypatch):
    monkeypatch.setattr("comex_fast.discovery.neighbours._ROWS_IN_A_CELL", 80)
    pile, origins = repeated(PILE, 5)
    assert same_groups(bursts_of(BASE, LABELS, pile)[1], origins)


def test_a_picture_under_two_labels_stays_two():
    of_base, _ = bursts_of(torch.cat([BASE, BASE[:1]]), np.append(LABELS, 2), repeated(PILE, 3)[0])
    assert len(set(of_base)) == len(BASE) + 1


def test_one_labelled_image_a_class_gives_no_spread_to_judge_by():
    assert len(set(bursts_of(BASE[::30], LABELS[::30], repeated(PILE, 3)[0])[1])) == 3 * len(PILE)


def test_among_lone_images_only_a_long_burst_is_joined():
    pile, _ = repeated(PILE, [20, 3] + [1] * (len(PILE) - 2))
    assert same_groups(bursts_of(BASE, LABELS, pile)[1], np.arange(len(pile)).clip(19))


def test_enough_bursts_must_remain_for_the_count():
    pile = repeated(PILE[-30:], 5)[0]
    assert [len(set(bursts_of(BASE, LABELS, pile, count)[1])) for count in (None, 3, 4)] == [30, 30, 150]


@pytest.mark.parametrize("size", [15, 40, 300])
def test_a_class_of_very_similar_images_is_no_burst(size):
    features, truth = blobs([15, 15, 15, 60, 40, 30, 1], 2, 128)
    pile, origins = repeated(features, [3] * len(PILE) + [size])
    assert same_groups(survey(BASE, LABELS, pile, None, 0).labels, truth[origins])


def test_bursts_count_once_in_the_survey_and_in_full_in_the_order_of_clusters():
    base, base_origins = repeated(BASE, 2)
    pile, origins = repeated(PILE, np.where(TRUTH == 5, 15, 1))
    found = survey(base, LABELS[base_origins], pile, None, 0)
    assert found.novel_classes == 3 and found.labels.tolist() == np.array([0, 1, 2, 4, 5, 3])[TRUTH[origins]].tolist()
