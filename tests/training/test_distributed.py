"""The number of ranks does not change the method."""

import json
from pathlib import Path
from unittest.mock import ANY

import on_each_rank
import pytest
import torch

import comex_fast
from helpers import assert_follows_the_stored_curve, assert_same_weights, tiny, tiny_flags, torchrun


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_ranks_match_one_process(ranks, tmp_path):
    alone, together = tmp_path / "alone", tmp_path / "together"
    on_each_rank.main(alone)
    torchrun(ranks, Path(on_each_rank.__file__), together)

    assert json.loads((together / "config.json").read_text())["processes"] == ranks
    assert_same_weights(alone, together, tolerance=1e-4)
    for out in alone, together:
        assert_follows_the_stored_curve(out / "stored")
    first, second = (json.loads((out / "metrics.json").read_text()) for out in (alone, together))
    assert first["task_agnostic"] == second["task_agnostic"]
    for rank in range(ranks):  # Each image once and in order, even where a rank has none.
        torch.testing.assert_close(torch.load(together / f"features-{rank}.pt"), torch.load(alone / "features-0.pt"))


@pytest.mark.slow
def test_a_run_compiled_on_two_ranks_opens_in_one_eager_process(tmp_path):
    run = torchrun(2, "-m", "comex_fast", *tiny_flags(tmp_path), "--compile")
    assert run.stdout.count("task-aware") == 1
    stored = json.loads((tmp_path / "metrics.json").read_text())
    (tmp_path / "model.safetensors").unlink()  # So that it is rebuilt from the checkpoint.
    stages = json.loads((tmp_path / "cost.json").read_text())
    assert comex_fast.train(tiny(tmp_path)) == stored | {"cost": ANY}
    again = json.loads((tmp_path / "cost.json").read_text())
    assert [name for name in stages if again[name]["flop"] != stages[name]["flop"]] == []
