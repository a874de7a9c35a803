"""Datasets, modules and losses that a Python caller brings, and the state in which a call leaves the process."""

import copy
import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Subset, TensorDataset

import comex_fast
from comex_fast import InputError
from comex_fast.cli import main
from helpers import assert_same_weights, photo, read_rows, tiny

DIGITS = load_digits()
PIXELS, LABELS = torch.from_numpy(DIGITS.images[:, None] / 16).float(), torch.from_numpy(DIGITS.target)
KNOWN = Subset(TensorDataset(PIXELS, LABELS), np.flatnonzero(DIGITS.target < 3)[:90].tolist())
NOVEL_ROWS = np.flatnonzero(DIGITS.target >= 8)[:60].tolist()
PILE = Subset(TensorDataset(PIXELS, LABELS), NOVEL_ROWS)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())

    def forward(self, images):
        return self.layers(images).view(len(images), -1)


def train(out, settings=None, **given):
    config = tiny(out, **{"num_novel_classes": 2, "train_per_class": None} | (settings or {}))
    return comex_fast.train(config, **{"labelled": KNOWN, "unlabelled": PILE} | given)


def test_the_examples_in_the_docs(album, dinov2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "known", "pile":
        Path(folder).symlink_to(album / folder)
    page = (Path(__file__).parent.parent / "docs/python.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace("facebook/dinov2-small", dinov2), names)
    assert names["features"].shape == (len(names["paths"]), 16)
    assert names["found"].labels_[: len(names["labels"])].tolist() == names["labels"].tolist()
    assert names["metrics"]["images"]["novel_train"] == 115
    assert len(names["ranked"]) == 3 and names["ranked"][0] == names["best"]
    runs = {variant: seeds[0] for variant, seeds in names["summary"].runs.items()}
    assert [run["method"] for run in runs.values()] == ["comex", "MeanTeacher"]
    assert runs["method=MeanTeacher"]["task_aware"]["novel_train"] > 60
    assert re.search(r"```python\n(import copy.*?)```", page, re.DOTALL)[1].count("\n") < 40


def test_datasets_and_a_module_learn_and_open_again(tmp_path):
    module, truth = Own().eval(), LABELS[NOVEL_ROWS]
    metrics = train(tmp_path, {"pretrain_epochs": 10, "epochs": 10, "recipe": "best"}, encoder=module, truth=truth)
    assert metrics["task_aware"]["base_test"] > 90 and metrics["task_aware"]["novel_train"] > 80
    assert not module.training and not torch.equal(module.layers[0].weight, Own().layers[0].weight)

    untrained, rows = Own(), read_rows(tmp_path / "assignments.csv")
    answers = comex_fast.load(tmp_path, encoder=untrained).predict(PIXELS[NOVEL_ROWS])
    assert [(row["path"], row["label"]) for row in rows] == [
        (f"unlabelled/{place:02d}", answer.label) for place, answer in enumerate(answers)
    ]
    given = {"labelled": KNOWN, "unlabelled": PILE, "truth": truth, "encoder": untrained}
    assert comex_fast.evaluate(tmp_path, **given, device="cpu", precision="fp32", report=True) == metrics
    assert torch.equal(untrained.layers[0].weight, Own().layers[0].weight)
    with pytest.raises(InputError, match="encoder is a Own that came from Python"):
        comex_fast.load(tmp_path)
    with pytest.raises(InputError, match="pass them again as labelled="):
        comex_fast.evaluate(tmp_path)


def test_the_labels_of_the_unlabelled_items_steer_nothing(tmp_path):
    train(tmp_path / "with", truth=LABELS[NOVEL_ROWS])
    train(
        tmp_path / "without",
        unlabelled=[Image.fromarray((255 * PIXELS[row, 0]).round().byte().numpy()) for row in NOVEL_ROWS],
    )
    assert_same_weights(tmp_path / "with", tmp_path / "without")


def test_an_extra_loss_is_added_to_each_step_of_discovery(tmp_path):
    shapes = []

    def constant(batch):
        parts = batch.features, batch.logits, batch.labels, batch.indices, batch.epoch, batch.projections
        shapes.append([list(part.shape) for part in parts])
        return torch.tensor(10.0)

    def discovery_losses(name):
        records = map(json.loads, (tmp_path / name / "log.jsonl").read_text().splitlines())
        return np.array([record["loss"] for record in records if record["phase"] == "discovery"])

    train(tmp_path / "plain")
    train(tmp_path / "constant", extra_loss=constant)
    assert shapes == [[[2, 32, 512], [2, 2, 32, 5], [17], [32], [], [2, 2, 32, 8]]] * 8
    assert discovery_losses("constant") == pytest.approx(discovery_losses("plain") + 10)
    assert_same_weights(tmp_path / "plain", tmp_path / "constant")
    with pytest.raises(InputError, match="holds a run with an extra loss"):
        train(tmp_path / "constant")


def test_an_extra_module_trains_with_the_encoder_even_if_dynamo_cannot_trace_it(tmp_path, monkeypatch):
    class Shrink(nn.Module):
        def __init__(self):
            super().__init__()
            self.level = nn.Parameter(torch.ones(()))

        def forward(self, batch):
            torch._dynamo.graph_break()
            return batch.features.square().mean() + self.level.square()

    compile_it, loss, plain, shrunk = torch.compile, Shrink(), Own(), Own()
    monkeypatch.setattr(torch, "compile", lambda *args, **options: compile_it(*args, **options, backend="eager"))
    train(tmp_path / "plain", encoder=plain)
    train(tmp_path / "shrunk", {"compile": True}, encoder=shrunk, extra_loss=loss)
    assert loss.level < 0.9 and shrunk.layers[1].weight.sum() < plain.layers[1].weight.sum() - 0.1


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"labelled": PIXELS[:4]}, r"labelled\[0\] needs a label"),
        ({"labelled": [(PIXELS[0], -1)]}, "whole number from 0, not -1"),
        ({"labelled": []}, "labelled is empty"),
        ({"unlabelled": PIXELS[:4] - 0.5}, r"unlabelled\[0\]: .* normalises it itself"),
        ({"unlabelled": iter(PIXELS)}, "a Dataset with a length"),
        ({"unlabelled": None}, "must be given together"),
        ({"truth": [1, 2]}, "2 labels for 60 unlabelled items"),
        ({"encoder": nn.Identity()}, r"into a tensor \[2, D\], not \[2, 3, 8, 8\]"),
        ({"encoder": nn.Linear(5, 5)}, "the encoder fails on images"),
        ({"encoder": print}, "a name or an nn.Module"),
        ({"extra_loss": lambda batch: batch.labels}, "a tensor with one number"),
    ],
)
def test_bad_arguments(given, words, tmp_path):
    with pytest.raises(InputError, match=words):
        train(tmp_path, **given)


def test_every_form_of_a_picture_has_one_feature(tmp_path):
    picture, module = photo(0), Own()
    picture.save(tmp_path / "a.png")
    tensor = torch.from_numpy(np.array(picture)).permute(2, 0, 1)
    forms = [
        tmp_path / "a.png",
        str(tmp_path / "a.png"),
        picture,
        (picture, 7),
        np.array(picture),
        tensor,
        tensor / 255,
    ]
    features = comex_fast.embed(
        forms, module, 80, tmp_path, precision="fp32", mean=(0, 0, 0), std=(1, 1, 1), device="cpu"
    )
    square = np.array(picture.crop((15, 0, 105, 90)).resize((80, 80), Image.Resampling.BILINEAR))
    expected = copy.deepcopy(module).eval()(torch.from_numpy(square).permute(2, 0, 1)[None].contiguous() / 255)
    torch.testing.assert_close(features, expected.expand(len(forms), -1), atol=0.01, rtol=0)
    assert module.training and comex_fast.embed([], module, 8, tmp_path).shape == (0, 288)


def test_the_top_classes_come_in_order(album, tmp_path):
    path, classifier = next((album / "pile/large").iterdir()), comex_fast.load(album / "run")
    (ranked,) = classifier.top_k(path, 99)
    confidences = [answer.confidence for answer in ranked]
    assert sorted(answer.label for answer in ranked) == sorted(classifier.labels) and ranked[0].label == "novel-0"
    assert confidences == sorted(confidences, reverse=True) and sum(confidences) == pytest.approx(1)
    assert main(["predict", str(album / "run"), str(path), "--top-k", "2", "--out", str(tmp_path / "top.csv")]) == 0
    (row,) = read_rows(tmp_path / "top.csv")
    assert float(row["confidence_2"]) == pytest.approx(confidences[1], abs=1e-4) and "label_3" not in row
    with pytest.raises(InputError, match="whole number from 1"):
        classifier.top_k(path, 0)


def test_a_call_leaves_the_process_as_it_found_it(dinov2, tmp_path, monkeypatch):
    def state():
        transformers = pytest.importorskip("transformers")
        flags = torch.backends.cudnn.benchmark, torch._dynamo.config.optimize_ddp, torch.is_grad_enabled()
        others = signal.getsignal(signal.SIGINT), Image.MAX_IMAGE_PIXELS, transformers.logging.is_progress_bar_enabled()
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), dict(os.environ), flags, others

    graphs, compile_it = [], torch.compile
    callers = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    callers(torch.ones(1))
    monkeypatch.setattr(torch, "compile", lambda *args, **options: compile_it(*args, **options, backend="eager"))
    monkeypatch.setattr("comex_fast.machine.process.keep_freed_memory", lambda: pytest.fail("malloc was tuned"))
    before = state()
    comex_fast.train(tiny(tmp_path, compile=True))
    comex_fast.evaluate(tmp_path)
    comex_fast.load(tmp_path).predict(photo(0))
    comex_fast.embed([photo(0)], dinov2, 16)
    callers(torch.ones(1))
    assert state() == before and len(graphs) == 1
