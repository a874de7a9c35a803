"""Which photos follow a move, on overlapping classes whose clusters were named through the questions."""

import numpy as np
import pytest

import comex_fast
from bench.answers import harms, named, surveyed
from comex_fast.review import actions
from helpers import photos_of


def overlapping(seed):
    """Four families of four kindred classes. The survey joins some of them, as it does with similar products."""
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(16), 25)
    features = rng.normal(size=(4, 32))[truth % 4] + 0.35 * rng.normal(size=(16, 32))[truth]
    features = (features + 0.6 * rng.normal(size=features.shape)).astype(np.float32)
    given = np.where((truth < 5) & (np.arange(400) % 2 == 0), truth, -1)
    return named(surveyed(features, given), truth), truth


@pytest.mark.parametrize("seed", range(3))
def test_no_true_correction_makes_more_than_five_right_photos_wrong(seed):
    counts = harms(*overlapping(seed), order=seed)
    assert len(counts) > 20 and max(counts) <= 5


@pytest.mark.parametrize("seed", range(3))
def test_after_any_move_every_photo_has_its_old_label_or_the_move_s(seed):
    (sorting, truth), rng, followed = overlapping(seed), np.random.default_rng(seed), 0
    for row in rng.choice(rng.permutation(np.flatnonzero(sorting.is_free))[:30], 60).tolist():
        label, before = str(rng.choice([truth[row], rng.integers(20)])), np.array(sorting.labels)[sorting.places]
        sorting = sorting.after(actions.label_photos(sorting, {row: label}))
        after = np.array(sorting.labels)[sorting.places]
        assert set(after[after != before]) <= {label}
        followed += (after != before).sum() > 1
    assert followed


def test_photos_that_were_taken_back_follow_no_more(mixed):
    review, (first, second, *others) = comex_fast.open_review(mixed), photos_of(mixed, "small")
    review.rename("novel-1", "medium")
    assert review.move([first], "wren") == 14
    review.take_back_followers()
    assert review.move([second], "wren") == 0 and {review.labels()[path] for path in others} == {"medium"}


def test_moving_a_photo_back_brings_its_followers_back(mixed):
    review, first = comex_fast.open_review(mixed), photos_of(mixed, "small")[0]
    review.rename("novel-1", "medium")
    before = review.labels()
    assert review.move([first], "wren") == 14
    review.move([first], "medium")
    assert review.labels() == before
