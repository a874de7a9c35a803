"""Runs the CUDA branches on a machine that has no GPU. The stand-in must be in place before a process starts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import null_gpu

ROOT = Path(__file__).parent.parent
CUDA_TESTS = sorted((ROOT / "tests" / "cuda").glob("test_*.py"))


@pytest.fixture(autouse=True)
def available():
    reason = null_gpu.why_unavailable()
    assert not (reason and os.environ.get("COMEX_NEEDS_NULL_GPU")), reason
    if reason or torch.cuda.is_available():
        pytest.skip(reason or "these tests run on the GPU itself")


@pytest.mark.parametrize("tests", [*(f"cuda/{path.name}" for path in CUDA_TESTS), "data/test_loaders.py"])
def test_with_values(tests):
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", f"tests/{tests}"]
    run = subprocess.run(command, cwd=ROOT, env=null_gpu.environment(values=True), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
    assert "GPU" not in run.stdout, "a test skipped itself"


@pytest.mark.slow
def test_the_imagenet_step_is_one_graph_within_its_traffic_budget(tmp_path):
    command = [sys.executable, "-m", "bench.rehearse", "--out", tmp_path / "counts.json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-6000:]
    counts = json.loads((tmp_path / "counts.json").read_text())
    assert (counts["graphs"], counts["syncs"], counts["violations"]) == (1, 0, 0)
    assert counts["fast"] == {"graphs": 1, "syncs": 0, "violations": 0, "launches": counts["fast"]["launches"]}
    assert 200 < counts["fast"]["launches"] <= 550
    assert counts["captured_with_two_ranks"]
    assert counts["tflop"] == pytest.approx(5.5, abs=0.1)
    # Each lower bound is what no implementation can avoid, so a counter that misses kernels fails too.
    assert 20 < counts["traffic_gb"]["encoder"] <= 23
    assert 0.3 < counts["traffic_gb"]["input"] <= 1.5
    assert 0.5 < counts["traffic_gb"]["heads"] <= 1.25


@pytest.mark.slow
def test_a_whole_fast_run_stays_on_its_card(tmp_path):
    command = [sys.executable, "-m", "bench.rehearse", "--run", "cifar100-50", "--out", tmp_path / "counts.json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0 and "replaces it" not in run.stderr, run.stderr[-6000:]
    counts = json.loads((tmp_path / "counts.json").read_text())
    assert counts["violations"] == 0 and counts["replays"] > 3000
    assert 50 < counts["syncs"] <= 300 and 1000 < counts["launches"] <= 30_000
    assert 30e6 < counts["bytes_to_host"] <= 100e6
