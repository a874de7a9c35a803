import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

import comex_fast
from comex_fast.inference.calibration import choose_images, fit_readout
from helpers import tiny


def test_the_readout_is_logistic_regression_on_unit_features():
    torch.manual_seed(0)
    labels = torch.arange(120) % 4
    features, readout = 7 * (torch.randn(120, 6) + torch.randn(4, 6)[labels]), torch.nn.Linear(6, 4)
    fit_readout(readout, features, labels)
    units = normalize(features, dim=-1)
    expected = LogisticRegression(C=10, tol=1e-8, max_iter=1000).fit(units, labels).predict_proba(units)
    np.testing.assert_allclose(readout(units).softmax(-1).detach(), expected, atol=2e-3)


def test_a_large_data_set_is_sampled_in_proportion():
    base, novel = choose_images(1_130_000, 39_000, 0, None)
    assert (len(base) + len(novel), novel.max() < 39_000) == (100_000, True)
    assert len(novel) == pytest.approx(3336, rel=0.05)


def test_calibration_restores_the_base_classes_and_changes_nothing_else(tmp_path):
    plain, calibrated = (
        comex_fast.train(tiny(tmp_path / str(flag), calibrate=flag, test_per_class=20)) for flag in (False, True)
    )
    assert calibrated["task_agnostic_uncalibrated"] == plain["task_agnostic"]
    assert calibrated["task_aware"] == plain["task_aware"]
    assert calibrated["task_agnostic"]["base"] > plain["task_agnostic"]["base"]
    assert comex_fast.evaluate(tmp_path / "True", device="cpu", precision="fp32") == calibrated


@pytest.mark.parametrize("rows", [10, 300])
def test_rounding_does_not_move_the_fit_even_with_an_empty_cluster(rows):
    torch.manual_seed(0)
    features, labels = 3 + torch.randn(rows, 16), torch.arange(rows) % 4
    first, second = torch.nn.Linear(16, 5), torch.nn.Linear(16, 5)
    fit_readout(first, features, labels)
    fit_readout(second, features + 1e-6 * torch.randn_like(features), labels)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=1e-3)
    assert not first(normalize(features, dim=-1)).softmax(-1)[:, 4].any()
