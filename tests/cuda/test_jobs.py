"""Whole runs on CUDA: replayed from a graph, eager, resumed, in fp16, on the second card and on two ranks."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch

import comex_fast
from bench import null_gpu
from comex_fast.errors import Stopped, TrainingError
from comex_fast.training.step import Step
from helpers import (
    STORED,
    assert_follows_the_stored_curve,
    assert_same_weights,
    stored_curve,
    tiny,
    torchrun,
    write_tree,
)

# The null GPU computes with the CPU's own ops. A card sums in another order.
SAME = 0.0 if null_gpu.is_active() else 1e-3
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def run(out, **settings):
    comex_fast.train(tiny(out, **{"device": "cuda", "backend": "torch", "noise": 0.0, "base_lr": 0.02} | settings))
    return out


def described(out):
    return json.loads((out / "config.json").read_text())


@pytest.fixture
def eager(tmp_path):
    return run(tmp_path / "eager", cuda_graph=False, encoder_lr_scale=0.5)


def test_a_graph_gives_the_weights_of_eager_steps_and_of_the_cpu(eager, tmp_path):
    graphed = run(tmp_path / "graph", encoder_lr_scale=0.5)
    assert described(graphed)["cuda_graph"]
    assert_same_weights(graphed, eager, SAME)
    # Over more steps, a rounding of 2e-7 tips a ReLU in half of all trials, and the weights then part by 1e-2.
    short = {"pretrain_epochs": 0, "epochs": 1, "calibrate": False, "encoder_lr_scale": 0.5}
    on_card, on_cpu = (run(tmp_path / device, device=device, **short) for device in ("cuda", "cpu"))
    assert_same_weights(on_card, on_cpu, max(SAME, 1e-5))


def test_a_rate_that_the_graph_cannot_see_would_show(eager, tmp_path, monkeypatch):
    call, rates = Step.__call__, []

    def with_the_rate_at_a_new_address(step, batch):
        rates.append(step.learning_rate.clone())
        step.optimisers.all[0].param_groups[0]["lr"] = rates[-1]
        call(step, batch)

    monkeypatch.setattr(Step, "__call__", with_the_rate_at_a_new_address)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_weights(run(tmp_path / "stale", encoder_lr_scale=0.5), eager, 1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_graphed_run_resumes(precision, tmp_path, monkeypatch):
    whole, call, steps = run(tmp_path / "whole", precision=precision, cuda_graph=False), Step.__call__, []

    def stop_after_the_first_replays(step, batch):
        call(step, batch)
        steps.append(step)
        if len(steps) == 7:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Step, "__call__", stop_after_the_first_replays)
    with pytest.raises(Stopped):
        run(tmp_path / "resumed", precision=precision)
    assert steps[-1].graphed.graph is None, "a stopped run must not keep its graph"
    assert_same_weights(run(tmp_path / "resumed", precision=precision), whole, SAME)


def test_fp16_follows_fp32(tmp_path):
    half, full = (run(tmp_path / precision, precision=precision) for precision in ("fp16", "fp32"))
    losses = [json.loads((out / "metrics.json").read_text())["head_losses"] for out in (half, full)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    assert torch.load(half / "checkpoint.pt")["scaler"]["scale"] > 1


def test_a_step_that_waits_for_the_device_is_refused_with_advice(counting, tmp_path, monkeypatch):
    update = Step._update
    monkeypatch.setattr(Step, "_update", lambda step, batch: (update(step, batch), torch.cuda.synchronize()))
    with counting() as counts, pytest.raises(TrainingError, match="--no-cuda-graph"):
        run(tmp_path)
    assert counts["violations"] and not counts["replays"]


def test_every_step_after_the_warm_up_is_one_replay(counting, tmp_path):
    with counting() as counts:
        run(tmp_path)
    assert (counts["captures"], counts["replays"], counts["violations"]) == (1, 10 - 3, 0)


def test_auto_runs_every_kernel_that_passes_its_check(tmp_path):
    small = {"batch_size": 10, "num_heads": 1, "queue_size": 8, "train_per_class": 2, "epochs": 3}
    fused, plain = run(tmp_path / "auto", backend="auto", **small), run(tmp_path / "plain", **small)
    assert (described(fused)["backend"], described(fused)["replaced_kernels"]) == ("triton", [])
    assert_same_weights(fused, plain, 1e-3)


@pytest.mark.parametrize("loader", ["torch", "dali"])
def test_streamed_jpegs_at_growing_sizes(loader, tmp_path):
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    sizes = {"image_size": 32, "start_size": 16, "treat_as_large": True, "pad_prob": 0.0, "rotate": 0.0}
    data = {"data_dir": write_tree(tmp_path / "tree", train=10), "num_base_classes": 2, "num_novel_classes": 2}
    settings = {"encoder": "slimnet", "batch_size": 8, "loader": loader, **sizes, **data}
    graphed, eager = run(tmp_path / "graph", **settings), run(tmp_path / "eager", cuda_graph=False, **settings)
    assert_same_weights(graphed, eager, SAME)
    assert comex_fast.evaluate(graphed, device="cuda", backend="torch", loader=loader)["skipped_files"] == 0


@two_cards
def test_the_second_card(eager, tmp_path):
    try:
        assert_same_weights(run(tmp_path / "second", device="cuda:1", encoder_lr_scale=0.5), eager, SAME)
    finally:
        torch.cuda.set_device(0)


@two_cards
def test_two_ranks_replay_one_graph_each(tmp_path):
    finished = torchrun(2, Path(__file__).with_name("on_each_card.py"), tmp_path)
    assert "null GPU:" not in finished.stderr
    assert (described(tmp_path / "graph")["processes"], described(tmp_path / "graph")["cuda_graph"]) == (2, True)
    for name in "graph", "resumed":
        assert_same_weights(tmp_path / name, tmp_path / "eager", SAME)
    assert_same_weights(tmp_path / "stored", tmp_path / "stored-eager", SAME)
    for rank in range(2):
        assert (tmp_path / f"replays-{rank}").read_text() == "4"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_fast_recipe_s_step_is_captured_whole(precision, tmp_path):
    fast = {"encoder": "whitened-slimnet", "optimiser": "muon", "warmup_share": 0.1}
    graphed = run(tmp_path / "graph", precision=precision, **fast)
    assert described(graphed)["cuda_graph"]
    assert_same_weights(graphed, run(tmp_path / "eager", precision=precision, cuda_graph=False, **fast), SAME)


def test_stored_targets_are_renewed_between_the_replays(tmp_path):
    settings = STORED | {"equal_classes": True, "head_epochs": 0}
    graphed = run(tmp_path / "graph", **settings)
    assert described(graphed)["cuda_graph"]
    assert_same_weights(graphed, run(tmp_path / "eager", cuda_graph=False, **settings), SAME)


def test_stored_targets_start_from_a_survey_and_end_in_the_heads_fit(tmp_path):
    out = run(tmp_path, **STORED, num_novel_classes="auto", epochs=1)
    assert {"survey", "targets for epoch 1", "heads"} <= json.loads((out / "cost.json").read_text()).keys()


def test_stored_targets_follow_the_stored_curve(tmp_path):
    stored_curve(tmp_path, device="cuda", backend="torch")
    assert_follows_the_stored_curve(tmp_path)


def test_the_heads_fit_and_adamw_are_replayed_too(tmp_path):
    settings = STORED | {"optimiser": "adamw", "epochs": 2, "target_epochs": 2, "equal_classes": True}
    assert_same_weights(
        run(tmp_path / "graph", **settings), run(tmp_path / "eager", cuda_graph=False, **settings), SAME
    )
