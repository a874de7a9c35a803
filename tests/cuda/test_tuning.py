"""Choices are timed once for each shape, and never during a capture."""

from typing import NamedTuple

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from comex_kernels import cosine_logits, fused, plain, race, timing
from comex_kernels.fused import tuning
from kernel_cases import assert_close


class Candidate(NamedTuple):
    programs: int
    milliseconds: float


CANDIDATES = Candidate(1, 3.0), Candidate(2, 1.0), Candidate(3, 2.0)


@pytest.fixture
def ran(monkeypatch):
    """What has run. The real timer does its work, and then reports the time that the last candidate claims."""
    ran, measure = [], timing.milliseconds
    monkeypatch.setattr(timing, "milliseconds", lambda *args, **how: (measure(*args, **how), ran[-1].milliseconds)[1])
    monkeypatch.setattr(tuning, "chosen", {})
    monkeypatch.setattr(race, "winners", {})
    return ran


@pytest.fixture
def launch(ran, monkeypatch):
    def launcher(candidate, tensor, out, wrong):
        ran.append(candidate)
        out.fill_(2 if candidate != wrong else 3)

    def launch(tensor, wrong=None):
        ran.clear()
        tuning.run_fastest(launcher, CANDIDATES, tensor, tensor, wrong)

    monkeypatch.setattr(tuning, "INTERPRETED", False)
    return launch


def test_the_fastest_candidate_is_found_once_for_each_shape(launch, ran):
    for size, is_new in (2, True), (2, False), (3, True), (2, False):
        tensor = torch.zeros(size, device="cuda")
        launch(tensor)
        assert tensor.tolist() == [2] * size
        assert set(ran) == (set(CANDIDATES) if is_new else {CANDIDATES[1]})


def test_a_candidate_that_disagrees_with_the_others_is_never_chosen(launch, ran):
    with pytest.warns(UserWarning, match=r"only the candidates \[0, 2\]"):
        launch(torch.zeros(2, device="cuda"), wrong=CANDIDATES[1])
    assert ran[-1] == CANDIDATES[2]


def test_a_capture_takes_the_first_candidate_and_leaves_the_choice_open(launch, ran):
    tensor, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(tensor)
    assert ran == [CANDIDATES[0]]
    launch(tensor)
    assert ran[-1] == CANDIDATES[1]


def test_deterministic_algorithms_switch_the_timing_off(launch, ran, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    launch(torch.zeros(2, device="cuda"))
    assert ran == [CANDIDATES[0]]


@pytest.mark.parametrize("faster", ["triton", "torch"])
def test_auto_runs_the_faster_backend_even_under_checkpointing(faster, ran, monkeypatch):
    twin = plain.cosine_logits
    claims = {name: Candidate(0, 1.0 if name == faster else 2.0) for name in ("triton", "torch")}
    monkeypatch.setattr(fused, "cosine_logits", lambda *args: (ran.append(claims["triton"]), twin(*args))[1])
    monkeypatch.setattr(plain, "cosine_logits", lambda *args: (ran.append(claims["torch"]), twin(*args))[1])
    feats, prototypes = torch.rand(4, 8).cuda().requires_grad_(), torch.rand(3, 8).cuda()

    checkpoint(cosine_logits, feats, prototypes, use_reentrant=False, preserve_rng_state=False).sum().backward()

    assert_close(feats.grad, torch.autograd.grad(twin(feats, prototypes).sum(), feats)[0])
    ran.clear()
    cosine_logits(feats, prototypes)
    assert ran == [claims[faster]]
