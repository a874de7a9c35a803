"""Runs the CUDA branches on a machine that has no GPU. The stand-in must be in place before a process starts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import null_gpu

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def available():
    reason = null_gpu.why_unavailable()
    assert not (reason and os.environ.get("COMEX_NEEDS_NULL_GPU")), reason
    if reason or torch.cuda.is_available():
        pytest.skip(reason or "these tests run on the GPU itself")


@pytest.mark.parametrize(
    "tests", ["cuda/test_jobs.py", "cuda/test_loading.py", "cuda/test_capture_rules.py", "data/test_loaders.py"]
)
def test_with_values(tests):
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", f"tests/{tests}"]
    run = subprocess.run(command, cwd=ROOT, env=null_gpu.environment(values=True), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
    assert "GPU" not in run.stdout, "a test skipped itself"
