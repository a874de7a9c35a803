"""A caller's own method, hooks and encoder take the same way as the built-in ones."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import comex_fast
from comex_fast import InputError, preset
from comex_fast.errors import Stopped
from comex_fast.methods.comex import ComEx
from comex_fast.methods.stored.method import StoredTargets
from helpers import STORED, assert_same_weights, command, labels_of, read_rows, stop_at, tiny, write_tree


class Entropy(comex_fast.Method):
    weight = 0.5

    def __init__(self, setup):
        super().__init__(setup)
        self.temperature = nn.Parameter(torch.tensor(0.1))

    def loss(self, batch):
        logs, known = (batch.logits[0, 0] / self.temperature.abs()).log_softmax(-1), len(batch.labels)
        return nn.functional.nll_loss(logs[:known], batch.labels) - self.weight * (logs * logs.exp())[known:].mean()


def log_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def test_a_subclass_that_changes_nothing_trains_as_the_built_in_method(tmp_path):
    class Same(ComEx):
        pass

    comex_fast.train(tiny(tmp_path / "built-in"))
    assert comex_fast.train(tiny(tmp_path / "own"), method=Same)["method"] == "Same"
    assert_same_weights(tmp_path / "built-in", tmp_path / "own")


def test_an_own_method_resumes_and_opens_without_its_code(tmp_path, monkeypatch, capsys):
    metrics = comex_fast.train(tiny(tmp_path / "whole"), method=Entropy)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 6)
        comex_fast.train(tiny(tmp_path / "parts"), method=Entropy)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="another method"):
        patch.setattr(Entropy, "weight", 2.0)
        comex_fast.train(tiny(tmp_path / "parts"), method=Entropy)
    comex_fast.train(tiny(tmp_path / "parts"), method=Entropy)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert torch.load(tmp_path / "whole/checkpoint.pt")["learner"]["objective.temperature"] != 0.1
    assert comex_fast.evaluate(tmp_path / "whole", device="cpu", precision="fp32") == metrics
    assert command("train", "--config", tmp_path / "whole", "--out", tmp_path / "again") == 2
    assert "its own method" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "words"), [(comex_fast.Method, "needs a loss"), (len, "subclass"), ("x", "no --me")]
)
def test_what_is_no_method_is_refused(method, words, tmp_path):
    with pytest.raises(InputError, match=words):
        comex_fast.train(tiny(tmp_path), method=method)


@pytest.mark.parametrize(("settings", "shape"), [({}, (2, 2, 16, 5)), (STORED | {"head_epochs": 0}, (20, 5))])
def test_a_hook_sees_the_targets_and_the_images(settings, shape, tmp_path):
    seen = set()

    def look(batch):
        seen.add((batch.targets.shape, batch.images.shape[1:], round(float(batch.targets.detach().sum(-1).mean()), 2)))
        return 0 * batch.logits.sum()

    comex_fast.train(tiny(tmp_path, **settings), extra_loss=look)
    assert seen == {(shape, (32, 3, 8, 8), 1.0)}


def test_a_method_can_make_the_stored_targets_itself(tmp_path):
    class AllAlike(StoredTargets):
        def cluster(self, units, earlier, tools):
            classes, over_clusters = super().cluster(units, earlier, tools)
            return torch.eye(5)[3].expand_as(classes), over_clusters

    comex_fast.train(tiny(tmp_path, **STORED), method=AllAlike)
    assert {label for label in labels_of(tmp_path).values() if label.startswith("novel")} == {"novel-3"}


def test_a_sweep_takes_hooks_and_gives_each_run_its_own_copy(tmp_path):
    class Pull(nn.Module):
        def __init__(self):
            super().__init__()
            self.centre = nn.Parameter(torch.zeros(()))

        def forward(self, batch):
            return (batch.features - self.centre).square().mean()

    pull, grid = Pull(), {"method": ["simgcd", Entropy]}
    config = tiny(tmp_path, num_heads=1, queue_size=0)
    comex_fast.sweep(config, [0], grid, extra_loss=pull)
    assert [row["method"] for row in read_rows(tmp_path / "runs.csv")] == ["simgcd", "Entropy"] and pull.centre == 0
    for run in tmp_path.glob("method=*/seed0"):
        assert torch.load(run / "checkpoint.pt")["learner"]["objective.extra_loss.centre"] != 0
    latex = (tmp_path / "summary.tex").read_text()
    assert all(word in latex for word in (r"\caption{", r"\textbf{", "Recipe: paper")) and "Variant" not in latex
    with pytest.raises(InputError, match="with an extra loss"):
        comex_fast.sweep(config, [0], grid)


@pytest.mark.parametrize(("settings", "epochs"), [({}, [1, 2]), (STORED | {"epochs": 3, "target_epochs": 2}, [2, 3])])
def test_scoring_the_rounds_changes_nothing(settings, epochs, tmp_path):
    settings = settings | {"head_epochs": 0}
    metrics = comex_fast.train(tiny(tmp_path / "scored", **settings, score_rounds=True))
    comex_fast.train(tiny(tmp_path / "plain", **settings))
    assert_same_weights(tmp_path / "scored", tmp_path / "plain")
    scores = {line["epoch"]: line["accuracy"] for line in log_of(tmp_path / "scored") if "accuracy" in line}
    assert list(scores) == epochs and scores[epochs[-1]] == metrics["task_aware"]["novel_train"]


class Mixer(nn.Module):
    """It has no convolution, and its middle layer has negative outputs."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.offered = nn.Linear(3 * 16 * 16, 24), nn.Linear(24, 12), 0

    def forward(self, images):
        return self.last(self.first(images.view(len(images), -1)).tanh())

    def with_layers(self, images):
        self.offered += 1
        return self(images), self.first(images.view(len(images), -1))


@pytest.mark.parametrize("optimiser", ["muon", "adamw"])
def test_an_own_encoder_takes_the_fast_recipe(optimiser, tmp_path):
    settings = {"data_dir": write_tree(tmp_path / "data", size=(16, 16)), "num_base_classes": 2, "num_novel_classes": 2}
    settings |= {"budget": 1e-6, "optimiser": optimiser, "device": "cpu", "precision": "fp32", "report": False}
    encoder = Mixer()
    before = encoder.first.weight.detach().clone()
    comex_fast.train(preset(recipe="fast", **settings, out=tmp_path / "run"), encoder=encoder)
    assert encoder.offered and not torch.allclose(encoder.first.weight, before)
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "run/model.safetensors").values())


def test_adamw_resumes_to_the_same_bits(tmp_path, monkeypatch):
    comex_fast.train(tiny(tmp_path / "whole", optimiser="adamw"))
    stop_at(monkeypatch, 6)
    with pytest.raises(Stopped):
        comex_fast.train(tiny(tmp_path / "parts", optimiser="adamw"))
    comex_fast.train(tiny(tmp_path / "parts", optimiser="adamw"))
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_simgcd_has_its_authors_weights_and_the_others_schedule():
    configs = {name: preset(name, method="simgcd") for name in ("cifar10", "cifar100-50", "imagenet-a", "frozen")}
    assert [config.objective.entropy_weight for config in configs.values()] == [1, 4, 1, 2]
    assert all(config.schedule == preset(name, method="comex").schedule for name, config in configs.items())
