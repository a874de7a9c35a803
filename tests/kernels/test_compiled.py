"""The compiled kernels give torch's values in bfloat16, stay within their tensors, and have no race."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import comex_kernels

PACKAGE = Path(comex_kernels.__file__).parent
HEADS = ["sinkhorn", "queue_aggregate", "cosine_logits", "swapped_cross_entropy", "class_attention"]
ENCODER = ["resized_crops", "colour_views", "norm_relu", "norm_add_relu", "norm_relu_pool"]
# Some text of `fused/tiles.py`, what it becomes, and what the check then says.
FAULTS = {
    "value": ("return tl.dot(left, right, total,", "return tl.dot(left, right, 2 * total,", "differs from torch"),
    "bounds": ("tile, mask=(rows[:, None] < height)", "tile, mask=(rows[:, None] < height + 64)", "past the end"),
    "race": (
        "stack + (index * height + rows[:, None]) * width + cols[None, :]\n    tl.store",
        "stack + rows[:, None] * width + cols[None, :]\n    tl.store",
        "(write-write)",
    ),
}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (find_spec("ttsem") or os.environ.get("COMEX_NEEDS_NULL_GPU")), reason="ttsem is not installed"
    ),
]


def run_compiled(*names, kernels=PACKAGE.parent):
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": f"{kernels}{os.pathsep}{Path(__file__).parents[2]}",
    }
    command = [sys.executable, Path(__file__).with_name("run_compiled.py"), *names]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("names", [HEADS, ENCODER], ids=["heads", "encoder"])
def test_every_kernel_is_sound(names):
    run = run_compiled(*names)
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_fault_is_found(kind, tmp_path):
    sound, faulty, words = FAULTS[kind]
    tiles = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name) / "fused/tiles.py"
    assert sound in tiles.read_text()
    tiles.write_text(tiles.read_text().replace(sound, faulty, 1))
    run = run_compiled("cosine_logits", kernels=tmp_path)
    assert run.returncode == 1 and words in run.stderr, run.stderr[-3000:]
