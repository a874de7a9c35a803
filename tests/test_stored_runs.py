"""A run folder of every format must open whole in every later version. Never rewrite those in tests/runs/."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits

import comex_fast
from comex_fast.cli import main
from comex_fast.runs.folder import FORMAT, RunFolder
from helpers import assert_same_weights, command, labels_of, photos_of, read_rows, thawed, tiny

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


def assert_trained_alike(*files):
    """The readout is fitted after training, and the earlier fit stopped farther from its optimum."""
    weights = [{name: own for name, own in load_file(file).items() if "readout" not in name} for file in files]
    if "whitening.matrix" in weights[1]:  # Its entries reach 4,700, and their last bits depend on the processor.
        ours, theirs = (own.pop("whitening.matrix") for own in weights)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * float(theirs.abs().max()))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


def test_it_scores_and_answers_as_it_did(stored, run):
    metrics = comex_fast.evaluate(run, device="cpu", precision="fp32", report=True)
    assert metrics["task_agnostic"] == json.loads((stored / "metrics.json").read_text())["task_agnostic"]
    assert answers(run) == {path: pytest.approx(answer, abs=1e-3) for path, answer in answers(stored).items()}
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "seven" in page


def test_it_predicts_and_exports(stored, run):
    path, expected = next(iter(answers(stored).items()))
    pixels = np.delete(load_digits().images, np.s_[4::5], 0)[int(Path(path).stem)] * (255 / 16)
    (answer,) = comex_fast.load(run).predict(Image.fromarray(pixels.round().astype(np.uint8)))
    assert tuple(answer) == pytest.approx(expected, abs=1e-3)
    assert main(["export", str(run), "--format", "official", "--out", str(run / "run.cp")]) == 0


def test_it_resumes_from_its_checkpoint_in_the_middle_of_discovery(stored, run):
    (run / "model.safetensors").unlink()
    comex_fast.train(RunFolder(run).read_config(requested=True).with_settings(out=run))
    assert_trained_alike(run / "model.safetensors", stored / "model.safetensors")
    assert labels_of(run) == labels_of(stored)


def test_the_losses_follow_the_curve_that_the_first_release_gave(tmp_path):
    comex_fast.train(tiny(tmp_path, pretrain_epochs=3, epochs=6, warmup_epochs=2, log_every=1, jitter_prob=0.5))
    losses = [json.loads(line)["loss"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(json.loads((STORED / "loss_curve.json").read_text()), rel=2e-3)


def by_folder(labels, root):
    return {path.removeprefix(f"{root}/").removeprefix("/photos/"): label for path, label in labels.items()}


@pytest.mark.parametrize("first", ["review", "refine", "report", "predict"])
def test_a_run_that_release_0_1_reviewed_opens_with_every_answer(first, tmp_path):
    root, expected = (
        thawed("reviewed", tmp_path / "photos"),
        json.loads((STORED / "reviewed/expected.json").read_text()),
    )
    run, refined, reviewed = root / "run", labels_of(root / "run"), by_folder(expected["review"], root)
    if first == "predict":  # Like that release, it goes by the last refinement and by names.csv.
        before = {file: file.read_bytes() for file in run.iterdir()}
        answers = comex_fast.load(run).predict(list(refined))
        assert [answer.label for answer in answers] == [label.replace("novel-2", "sky") for label in refined.values()]
        assert {file: file.read_bytes() for file in run.iterdir()} == before
    elif first != "review":
        assert command(first, run) == 0
        assert by_folder(labels_of(run), root) == {path: own for path, own in reviewed.items() if own != "(discard)"}

    review = comex_fast.open_review(run)
    assert by_folder(review.labels(), root) == reviewed and not review.removed() and not review.problems
    review.undo()
    review.undo()
    assert {path: label for path, label in review.labels().items() if label != "(discard)"} == refined
    assert review.undoable() is None


def test_a_reviewed_run_of_format_2_opens_with_its_journal(tmp_path):
    root = thawed("reviewed", tmp_path / "photos", "run-2")
    expected, review = json.loads((root / "expected-2.json").read_text()), comex_fast.open_review(root / "run")
    assert review.labels() == {str(root / path): label for path, label in expected["review"].items()}
    review.undo()
    labels = {str(root / path): label for path, label in expected["undone"].items()}
    assert review.labels() == labels
    kept = {path: label for path, label in labels.items() if label != "(discard)"}
    assert [answer.label for answer in comex_fast.load(root / "run").predict(list(kept))] == list(kept.values())
    comex_fast.refine(root / "run")
    assert labels_of(root / "run") == kept


def test_a_fast_run_of_release_0_1_goes_on_with_its_own_settings(tmp_path):
    root = thawed("unfinished-fast", tmp_path / "fast")
    settings = {"data_dir": root / "data", "out": root / "run", "num_base_classes": 2, "num_novel_classes": 2}
    comex_fast.train(
        comex_fast.preset(
            "cifar10", recipe="fast", **settings, precision="fp32", compile=False, report=False, device="cpu"
        )
    )
    assert_trained_alike(root / "run/model.safetensors", root / "finished.safetensors")


def test_a_run_with_settings_that_are_gone_opens_and_says_what_it_lacks(tmp_path, caplog):
    run = shutil.copytree(STORED / "format-1", tmp_path / "run")
    description = json.loads((run / "config.json").read_text())
    description["settings"] |= {"class_prior": True, "inter_class_weight": 0.05, "join_bursts": True}
    (run / "config.json").write_text(json.dumps(description))
    assert comex_fast.load(run).labels == comex_fast.load(STORED / "format-1").labels
    (run / "model.safetensors").unlink()
    comex_fast.train(RunFolder(run).read_config(requested=True).with_settings(out=run))
    assert "goes on without --class-prior, --inter-class-weight" in caplog.text


def test_a_run_opens_whichever_release_of_transformers_named_its_layers(album, tmp_path):
    weights, photos = load_file(album / "run/model.safetensors"), photos_of(album / "run", "small")
    expected = comex_fast.load(album / "run").predict(photos)
    pairs = [("attention.attention.key", "attention.k_proj"), ("attention.output.dense", "attention.o_proj")]
    for earlier, later in pairs:
        own, other = (earlier, later) if any(earlier in name for name in weights) else (later, earlier)
        weights = {name.replace(own, other): tensor for name, tensor in weights.items()}
    run = shutil.copytree(album / "run", tmp_path / "run")
    assert weights.keys() != load_file(run / "model.safetensors").keys()
    save_file(weights, run / "model.safetensors")
    assert comex_fast.load(run).predict(photos) == expected


def test_an_unfinished_run_of_poolnet_resumes_from_its_pack_of_pixels(tmp_path):
    root = thawed("unfinished-stored", tmp_path / "stored")
    expected, begun = (
        json.loads((root / "losses.json").read_text()),
        RunFolder(root / "run").read_config(requested=True),
    )
    chosen = {name: begun.values()[name] for name in begun.chosen}
    comex_fast.train(comex_fast.preset("cifar100-50", recipe="fast", **chosen))
    losses = [json.loads(line)["loss"] for line in (root / "run/log.jsonl").read_text().splitlines()]
    assert len(losses) == len(expected) and losses[:11] == pytest.approx(expected[:11], rel=2e-3)  # Its first round.
    assert comex_fast.load(root / "run").config.architecture.encoder == "poolnet"
    with pytest.raises(comex_fast.InputError, match="has not trained on"):
        comex_fast.evaluate(root / "run", on=STORED / "unfinished-fast/data/train")


def test_a_pack_of_format_1_trains_as_its_folder_does(tmp_path):
    for name, data in ("pack", "unfinished-stored/files.pack"), ("folder", "unfinished-fast/data"):
        comex_fast.train(tiny(tmp_path / name, data_dir=STORED / data, num_base_classes=2, num_novel_classes=2))
    assert_same_weights(tmp_path / "pack", tmp_path / "folder")


def test_a_tuned_run_of_release_0_2_answers_and_resumes_as_it_did(tmp_path):
    run = thawed("reviewed", tmp_path / "photos", "run-tuned") / "run"
    labels = labels_of(run)
    assert [answer.label for answer in comex_fast.load(run).predict(list(labels))] == list(labels.values())
    (run / "model.safetensors").unlink()
    begun = RunFolder(run).read_config(requested=True)
    comex_fast.train(comex_fast.preset(recipe="tuned", **{name: begun.values()[name] for name in begun.chosen}))
    assert_trained_alike(run / "model.safetensors", STORED / "reviewed/run-tuned/model.safetensors")
