"""These tests need CUDA. Without a card, tests/test_null_gpu.py runs them on the null GPU."""

import pytest
import torch

from bench import null_gpu
from bench.null_gpu import counters


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def counting():
    if not null_gpu.is_active():
        pytest.skip("only the null GPU counts")
    return counters.counting
