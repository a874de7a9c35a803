"""A run folder of every format must open whole in every later version. Never rewrite those in tests/runs/."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import comex_fast
from comex_fast.cli import main
from comex_fast.runs.folder import FORMAT, RunFolder
from helpers import assert_same_weights, read_rows, tiny

STORED = Path(__file__).parent / "runs"


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request):
    return STORED / f"format-{request.param}"


@pytest.fixture
def run(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "run")


def answers(run):
    rows = read_rows(run / "assignments.csv")
    return {row["path"]: (row["label"], row["kind"], float(row["confidence"])) for row in rows}


def test_it_scores_and_answers_as_it_did(stored, run):
    metrics = comex_fast.evaluate(run, device="cpu", precision="fp32", report=True)
    assert metrics["task_agnostic"] == json.loads((stored / "metrics.json").read_text())["task_agnostic"]
    assert answers(run) == {path: pytest.approx(answer, abs=1e-3) for path, answer in answers(stored).items()}
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "seven" in page and 'id="count"' in page


def test_it_predicts_and_exports(stored, run):
    path, expected = next(iter(answers(stored).items()))
    pixels = np.delete(load_digits().images, np.s_[4::5], 0)[int(Path(path).stem)] * (255 / 16)
    (answer,) = comex_fast.load(run).predict(Image.fromarray(pixels.round().astype(np.uint8)))
    assert tuple(answer) == pytest.approx(expected, abs=1e-3)
    assert main(["export", str(run), "--format", "official", "--out", str(run / "run.cp")]) == 0


def test_it_resumes_from_its_checkpoint_in_the_middle_of_discovery(stored, run):
    (run / "model.safetensors").unlink()
    comex_fast.train(RunFolder(run).read_config(requested=True).with_settings(out=run))
    assert_same_weights(run, stored, tolerance=1e-3)


def test_a_program_written_for_the_first_release_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(STORED / "first_release_program.py"))["finished"]


def test_the_losses_follow_the_curve_that_the_first_release_gave(tmp_path):
    comex_fast.train(tiny(tmp_path, pretrain_epochs=3, epochs=6, warmup_epochs=2, log_every=1, jitter_prob=0.5))
    losses = [json.loads(line)["loss"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(json.loads((STORED / "loss_curve.json").read_text()), rel=2e-3)
