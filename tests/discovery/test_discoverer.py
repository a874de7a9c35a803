"""`Discoverer`, as an estimator and on the piles that are hard to get right."""

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from comex_fast import Discoverer
from comex_fast.discovery.familiarity import Familiarity
from comex_fast.discovery.separation import are_halves, dip
from comex_fast.evaluation.pile import under_own_names
from helpers import blobs


def pile(sizes, labelled, dim=64, seed=1):
    """Features, y and the truth. `labelled` says how many rows of each known class have a label."""
    features, truth = blobs(sizes, seed, dim)
    y = np.full(len(truth), -1)
    for label, count in enumerate(labelled):
        y[np.flatnonzero(truth == label)[:count]] = label
    return features.numpy(), y, truth


@parametrize_with_checks([Discoverer()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_known_classes_keep_their_numbers_and_new_ones_follow():
    features, y, truth = pile([40, 40, 60, 30], [15, 15])
    names = np.array([70, 3, 71, 72])
    model = Discoverer().fit(torch.from_numpy(features), np.where(y < 0, -1, names[y]))
    assert model.labels_.tolist() == names[truth].tolist() and model.num_novel_classes_ == 2

    later, _, later_truth = pile([5] * 4, [], seed=2)
    assert model.predict(later).tolist() == names[later_truth].tolist()
    assert model.classes_[model.predict_proba(later).argmax(1)].tolist() == names[later_truth].tolist()
    np.testing.assert_allclose(model.predict_proba(later).sum(1), 1)


def test_without_labels_every_class_is_new():
    features, _, truth = pile([60, 40, 30], [])
    assert Discoverer().fit_predict(features).tolist() == truth.tolist()


@pytest.mark.parametrize("large", [3000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_a_rare_class_is_found_beside_a_large_one_that_stays_whole(large):
    features, y, truth = pile([40, 40, large, 80, 15], [20, 20])
    assert Discoverer().fit_predict(features, y).tolist() == truth.tolist()


def test_one_labelled_photo_names_its_cluster():
    features, y, truth = pile([40, 40, 45, 25], [20, 20, 1])
    assert Discoverer().fit_predict(features, y).tolist() == truth.tolist()


def test_two_new_classes_close_beside_a_known_one_are_found():
    features, y, truth = pile([40, 40, 40, 36, 30], [20, 20, 20])
    centres = np.stack([features[truth == label].mean(0) for label in range(5)])
    features[truth > 2] += 0.7 * (centres[2] - centres[truth[truth > 2]])
    assert Discoverer().fit_predict(features, y).tolist() == truth.tolist()


def test_small_noisy_classes_stay_out_of_well_labelled_ones():
    rng, truth = np.random.default_rng(0), np.repeat(range(7), [200, 200, 200, 200, 300, 60, 60])
    features = 0.4 * rng.standard_normal((7, 128))[truth] + rng.standard_normal((len(truth), 128))
    model = Discoverer().fit(features, np.where((truth < 4) & (np.arange(len(truth)) % 4 > 0), truth, -1))
    assert model.num_novel_classes_ == 3 and (model.labels_[truth > 4] < 4).mean() < 0.1


def overlapping(sizes, seed):
    """Classes that lie about six deviations apart, and that each also vary along four axes of their own."""
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    centres, axes = 0.36 * rng.standard_normal((len(sizes), 96)), 0.2 * rng.standard_normal((len(sizes), 4, 96))
    varied = np.einsum("na,nad->nd", rng.standard_normal((len(truth), 4)), axes[truth])
    return centres[truth] + varied + 0.8 * rng.standard_normal((len(truth), 96)), truth


@pytest.mark.parametrize("size", [100, 1000])
@pytest.mark.parametrize("seed", range(2))
def test_the_count_of_overlapping_classes_does_not_grow_with_the_pile(size, seed):
    features, truth = overlapping([100] * 5 + [size] * 5, seed)
    model = Discoverer().fit(features, np.where(truth < 5, truth, -1))
    assert model.num_novel_classes_ == 5
    assert 85 < under_own_names(model.labels_[truth >= 5], truth[truth >= 5], 5)["all"] < 100


@pytest.mark.parametrize("seed", range(2))
def test_a_pile_of_overlapping_known_classes_has_no_new_one(seed):
    features, truth = overlapping([300] * 6, seed)
    assert Discoverer().fit(features, np.where(np.arange(len(truth)) % 10, -1, truth)).num_novel_classes_ == 0


@pytest.mark.parametrize("seed", range(8))
def test_a_tight_class_that_varies_along_few_axes_stays_whole(seed):
    rng, truth = np.random.default_rng(seed), np.repeat(range(5), [24, 24, 70, 30, 15])
    features = rng.standard_normal((5, 16))[truth]
    features[:, :3] += 0.01 * rng.standard_normal((len(truth), 3))
    y = np.where((truth < 2) & (np.arange(len(truth)) % 3 > 0), truth, -1)
    assert Discoverer().fit_predict(features, y).tolist() == truth.tolist()


def test_clutter_is_set_aside_and_scores_low():
    features, y, truth = pile([40, 40, 60, 50], [20, 20])
    clutter, strangers = np.random.default_rng(5).normal(size=(2, 30, 64))
    model = Discoverer().fit(np.vstack([features, clutter]), np.append(y, [-1] * 30))
    assert model.labels_[: len(y)].tolist() == truth.tolist() and (model.labels_[len(y) :] == -1).mean() > 0.8
    scores = model.score_samples(np.vstack([pile([10] * 4, [], seed=2)[0], strangers]))
    assert roc_auc_score(np.arange(70) < 40, scores) == 1


@pytest.mark.parametrize("size", [500, 1800])  # From several folds, and from one.
def test_familiarity_is_the_share_of_new_images_that_a_threshold_rejects(size):
    features, y, _ = pile([size] * 3, [20, 20], dim=32)
    later = torch.from_numpy(pile([1000] * 3, [], dim=32, seed=2)[0])
    scores = Familiarity.fit(torch.from_numpy(features), y, Discoverer().fit_predict(features, y))(later)
    assert [float((scores < share).float().mean()) for share in (0.1, 0.5)] == pytest.approx([0.1, 0.5], abs=0.07)


def test_no_new_class_may_be_asked_for():
    features, y, _ = pile([40, 40, 30], [20, 20])
    assert set(Discoverer(0).fit_predict(features, y)) <= {-1, 0, 1}


@pytest.mark.parametrize(
    ("count", "y", "words"),
    [
        ("many", [0, -1, -1], "must be 'auto'"),
        (3, [0, -1, -1], "the 2 unlabelled rows"),
        ("auto", ["cat", "", ""], "whole numbers"),
        ("auto", [0, -2, -1], "whole numbers"),
        ("auto", [0.5, -1, -1], "whole numbers"),
    ],
)
def test_bad_arguments(count, y, words):
    with pytest.raises(ValueError, match=words):
        Discoverer(count).fit(np.eye(3), y)


def test_only_groups_that_share_a_direction_are_halves_of_one_class():
    noise = torch.randn(2, 400, 8, generator=torch.Generator().manual_seed(0))
    axes = torch.eye(8)
    whole = 6 * axes[0] + noise[0]
    assert are_halves(whole[whole[:, 1] > 0], whole[whole[:, 1] <= 0])
    assert not are_halves(2 * axes[0] + noise[0], 2 * axes[1] + noise[1])  # They overlap as much.


def sheets(rows, seed):
    """Six classes, each a curved surface that is far wider than its noise."""
    rng, truth = np.random.default_rng(seed), np.arange(rows) % 6
    centres, phases, slopes = rng.normal(size=(6, 48)), rng.uniform(0, 7, (6, 48)), rng.normal(size=(6, 2, 48))
    angles = np.einsum("na,nad->nd", rng.uniform(-1.5, 1.5, (rows, 2)), slopes[truth]) + phases[truth]
    return centres[truth] + 0.5 * np.sin(angles) + 0.05 * rng.normal(size=(rows, 48)), truth


@pytest.mark.parametrize("rows,labelled", [(1500, 120), (1500, 1500), (15_000, 120)])
def test_classes_that_are_smooth_sheets_stay_whole_in_a_pile_of_any_size(rows, labelled):
    features, truth = sheets(rows, seed=rows + labelled)
    found = Discoverer().fit_predict(features, np.where((truth < 3) & (np.arange(rows) < labelled), truth, -1))
    assert found.max() == 5 and adjusted_rand_score(truth, found) > 0.99


def test_the_density_dips_between_two_classes_and_not_between_the_halves_of_one():
    noise = torch.randn(2, 60, 384, generator=torch.Generator().manual_seed(0))
    whole = noise.flatten(0, 1) * torch.where(torch.arange(384) == 0, 6, 1)
    assert dip(whole[whole[:, 0] > 0], whole[whole[:, 0] <= 0]) > 0.6
    assert dip(noise[0] + 8 * torch.eye(384)[0], noise[1]) < 0.1
