"""Whole runs, from the command line and from Python."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file

import comex_fast
from comex_fast.cli import main
from comex_fast.config import Config
from comex_fast.runs.folder import write_tensors
from comex_fast.settings import checks
from comex_fast.settings.presets import PRESETS
from helpers import PROGRAM, assert_same_weights, needs_triton, photo, tiny, tiny_flags, write_tree

TWO_AND_TWO = {"num_base_classes": 2, "num_novel_classes": 2}


def read(path):
    return json.loads(path.read_text())


def test_the_default_command_discovers_the_digits(tmp_path):
    run = subprocess.run(
        [sys.executable, Path(__file__).parent.parent / "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "images/s" in run.stderr and "task-agnostic" in run.stdout
    out = tmp_path / "runs/digits-seed0"
    metrics = read(out / "metrics.json")
    assert min(*metrics["task_aware"].values(), *metrics["task_agnostic"].values()) >= 90
    assert metrics["task_aware"]["novel_train"] > metrics["kmeans"]["novel_train"]
    assert metrics["head"] == np.argmin(metrics["head_losses"])
    assert Config().with_settings(**read(out / "config.json")["settings"]) == comex_fast.preset("digits")
    assert comex_fast.evaluate(out) == metrics


def test_novel_labels_and_test_images_never_steer_training(tmp_path):
    data = write_tree(tmp_path / "data")
    comex_fast.train(tiny(tmp_path / "first", data_dir=data, calibrate=True, **TWO_AND_TWO))

    novel = sorted([*(data / "train/cat").iterdir(), *(data / "train/dog").iterdir()])
    for path, folder in zip(novel, np.random.default_rng(0).permutation(["cat", "dog"] * 6), strict=True):
        path.rename(data / "train" / folder / path.name)
    for path in data.glob("test/*/*"):
        photo(999).save(path)
    comex_fast.train(tiny(tmp_path / "second", data_dir=data, calibrate=True, **TWO_AND_TWO))

    assert not all(path.exists() for path in novel)
    assert_same_weights(tmp_path / "first", tmp_path / "second")


def test_the_run_folder(tmp_path, caplog):
    data, out = write_tree(tmp_path / "data", classes=["=ant", "bee", "cat", "dog"]), tmp_path / "run"
    (data / "train/cat/broken.jpg").write_bytes(b"\xff\xd8")
    metrics = comex_fast.train(tiny(out, data_dir=data, tensorboard=True, profile=True, batch_size=4, **TWO_AND_TWO))

    description = read(out / "config.json")
    assert [description[key] for key in ("format", "device", "backend", "loader", "precision")] == [
        2,
        "cpu",
        "torch",
        "torch",
        "fp32",
    ]
    assert "torch" in description["versions"]
    with (out / "assignments.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["path", "label", "kind", "confidence"]
    assert len(rows) == 12 and all(
        Path(row["path"]).is_file() and 0.25 <= float(row["confidence"]) <= 1 for row in rows
    )
    assert {(row["label"], row["kind"]) for row in rows} <= {
        ("'=ant", "base"),
        ("bee", "base"),
        ("novel-0", "novel"),
        ("novel-1", "novel"),
    }
    assert metrics["skipped_files"] == 1 and "broken.jpg" in (out / "skipped.csv").read_text()
    assert "1 files were skipped" in caplog.text

    last = json.loads((out / "log.jsonl").read_text().splitlines()[-1])
    assert (last["phase"], last["epoch"], last["head_losses"]) == (
        "discovery",
        2,
        pytest.approx(metrics["head_losses"]),
    )
    assert 0 < last["data_wait_share"] < 1
    assert read(out / "trace-discovery.json")["traceEvents"]
    assert any(b"discovery/loss" in path.read_bytes() for path in (out / "tensorboard").iterdir())


def test_weights_and_biases_gets_the_log(tmp_path, monkeypatch):
    calls = []

    def init(**options):
        return SimpleNamespace(
            log=lambda values, step: calls.append((options["entity"], options["project"], step, values)), finish=list
        )

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init, __spec__=sys.__spec__))
    comex_fast.train(tiny(tmp_path, wandb="lab/ncd"))
    assert calls[-1][:3] == ("lab", "ncd", 10) and calls[-1][3]["discovery/loss"] > 0


@pytest.mark.parametrize(
    "settings",
    [
        {"queue_size": 3},
        {"queue_size": 5000},
        {"batch_size": 4096},
        {"batch_size": 4},
        {"class_experts": False},
        {"batch_experts": False},
    ],
    ids=str,
)
def test_unusual_settings_still_learn(settings, tmp_path, caplog):
    epochs = 8 if settings.get("batch_size") == 4096 else 2
    comex_fast.train(tiny(tmp_path, **{"pretrain_epochs": 0, "epochs": epochs, "base_lr": 0.03} | settings))
    losses = [json.loads(line)["loss"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0]
    assert ("raise --batch-size" in caplog.text) == (settings == {"batch_size": 4})


def test_batch_16_with_50_clusters(tmp_path, caplog):
    data = write_tree(tmp_path / "data", classes=[f"{number:02d}" for number in range(55)], train=2, test=1)
    comex_fast.train(tiny(tmp_path / "run", data_dir=data, num_novel_classes=50, batch_size=16, base_lr=0.02))
    records = [json.loads(line) for line in (tmp_path / "run/log.jsonl").read_text().splitlines()]
    assert records[-1]["step"] == 12 and records[-1]["loss"] < records[-2]["loss"]
    assert "15 novel rows for 50 clusters" in caplog.text


def test_a_collapse_is_reported(tmp_path, caplog):
    comex_fast.train(tiny(tmp_path))
    assert "one cluster" not in caplog.text
    weights = load_file(tmp_path / "model.safetensors")
    write_tensors(
        tmp_path / "model.safetensors",
        weights | {"experts.projectors.out_weight": 0 * weights["experts.projectors.out_weight"]},
    )
    comex_fast.evaluate(tmp_path)
    assert "Every novel image fell into one cluster" in caplog.text


@needs_triton
def test_backend_triton_trains_through_the_interpreter(tmp_path):
    settings = {"train_per_class": 2, "batch_size": 10, "num_heads": 1, "epochs": 1, "queue_size": 8, "base_lr": 0.02}
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [*PROGRAM, *tiny_flags(tmp_path / "triton", backend="triton", **settings), "--no-calibrate"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "triton backend (interpreted)" in run.stderr and run.returncode == 0, run.stderr
    comex_fast.train(tiny(tmp_path / "torch", **settings, calibrate=False))
    assert_same_weights(tmp_path / "triton", tmp_path / "torch", tolerance=1e-4)


def test_it_trains_without_triton_dali_or_a_compiler(tmp_path):
    code = "import sys; sys.modules['triton'] = sys.modules['nvidia.dali'] = None; "
    code += "from comex_fast.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *tiny_flags(tmp_path, loader="auto"), "--compile"]
    run = subprocess.run(command, env=os.environ | {"CXX": "no-such-compiler"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "torch backend, torch loader, not compiled" in run.stderr and "needs a compiler" in run.stderr


def test_estimate_projects_the_run_and_writes_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("comex_fast.jobs.estimate._MOST_STEPS", 5)
    assert main(["train", *tiny_flags(tmp_path / "run"), "--estimate"]) == 0
    printed = capsys.readouterr().out
    assert "discovery, 2 epochs at 8 px" in printed and "Limited by" in printed and "PFLOP" in printed
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_is_valid(name):
    assert checks.check(comex_fast.preset(name)) is None


def test_the_real_wandb_client_takes_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    comex_fast.train(tiny(tmp_path, wandb="ncd"))
    wandb.teardown()
    written = b"".join(path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert b"pretraining/loss" in written and b"discovery/loss" in written
