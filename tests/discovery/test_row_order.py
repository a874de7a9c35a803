"""What the survey finds depends on the rows, and not on their order or on a tight group among them."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from comex_fast import Discoverer
from comex_fast.discovery import neighbours
from helpers import blobs


def pile(seed, noise=0.0):
    (base, labels), (others, truth) = blobs([15] * 3, seed, 64), blobs([20, 20, 20, 40, 25], seed + 100, 64)
    features = np.concatenate([base, others])
    features += noise * np.random.default_rng(seed).normal(size=features.shape).astype(np.float32)
    return features, np.append(labels, [-1] * len(truth))


@pytest.mark.parametrize("seed", range(5))
def test_no_order_of_the_rows_changes_a_label(seed):
    features, given = pile(seed, noise=2.0)
    order = np.random.default_rng(seed).permutation(len(given))
    assert (
        Discoverer().fit_predict(features, given)[order] == Discoverer().fit_predict(features[order], given[order])
    ).all()


@pytest.mark.parametrize("size", [2, 8, 10, 20, 21, 60, 400])
@pytest.mark.parametrize("seed", range(3))
def test_a_tight_group_anywhere_leaves_the_others_their_known_classes(size, seed):
    (features, given), rng = pile(seed), np.random.default_rng([seed, size])
    before, place = Discoverer().fit_predict(features, given), rng.integers(len(given) // 2)
    group = rng.normal(size=64) + rng.choice([0, 0.01, 0.05]) * rng.normal(size=(size, 64))
    found = Discoverer().fit_predict(np.insert(features, place, group, 0), np.insert(given, place, [-1] * size))
    others = np.delete(found, np.s_[place : place + size])
    assert (others.clip(max=3) == before.clip(max=3)).all()


def test_the_search_for_neighbours_grows_about_as_the_rows_do(monkeypatch):
    compared, nearest = [], neighbours.nearest

    def counting(units, count, queries=None):
        compared[-1] += len(units) * len(units if queries is None else queries)
        return nearest(units, count, queries)

    monkeypatch.setattr(neighbours, "nearest", counting)
    for size in 100, 1000:
        compared.append(0)
        features, _ = blobs([size] * 25, 0, 16)
        Discoverer().fit(features, np.where(np.arange(len(features)) < 10, 0, -1))
    assert compared[1] < 15 * compared[0]


def test_the_cells_give_nearly_all_of_the_nearest_rows():
    units = normalize(blobs([300] * 20, 0)[0], dim=1)
    (cosines, found), (_, exact) = neighbours.nearby(units, 10), neighbours.nearest(units, 10)
    assert (found == exact).float().mean() > 0.98
    torch.testing.assert_close(cosines, (units[found] @ units[..., None])[..., 0])
