import numpy as np

from comex_fast.evaluation.pile import seeded_kmeans, under_one_match, under_own_names
from helpers import blobs


def test_one_match_forgives_swapped_known_labels_and_fixed_labels_do_not():
    labels, answers = np.array([0, 0, 1, 1, 2, 2, 3, 3]), np.array([1, 1, 0, 0, 5, 5, 4, -1])
    assert under_one_match(answers, labels, 2) == {"all": 87.5, "old": 100, "new": 75}
    assert under_own_names(answers, labels, 2)["all"] == 37.5


def test_seeded_kmeans_keeps_the_known_classes_and_finds_the_others():
    (base, base_labels), (pile, truth) = blobs([5, 5], 1), blobs([30, 0, 20, 10], 2)
    clusters = seeded_kmeans(base.numpy(), base_labels, pile.numpy(), 2, 0)
    assert under_own_names(clusters, truth, 2)["all"] == 100
