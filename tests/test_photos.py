"""Whole runs on a user's own photos."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import comex_fast
from comex_fast import InputError
from comex_fast.cli import main
from comex_fast.encoders.hub import build_encoder
from comex_fast.jobs import fitting
from comex_fast.settings.groups import Preprocessing
from helpers import KNOWN, PILE, album_config, assert_same_weights, photo, read_rows, scene


def answers_by_folder(run):
    found = {}
    for row in read_rows(run / "assignments.csv"):
        found.setdefault(Path(row["path"]).parent.name, Counter())[row["label"], row["kind"]] += 1
    return found


def test_it_finds_unequal_new_classes_and_labels_the_known_images(album):
    found = answers_by_folder(album / "run")
    assert {name: list(counts.values()) for name, counts in found.items()} == {name: [n] for name, n in PILE.items()}
    assert {name: next(iter(counts)) for name, counts in found.items()} == {
        "<b>ant & co": ("<b>ant & co", "base"),
        "café": ("café", "base"),
        "large": ("novel-0", "novel"),
        "medium": ("novel-1", "novel"),
        "small": ("novel-2", "novel"),
    }
    metrics, description = (json.loads((album / "run" / name).read_text()) for name in ("metrics.json", "config.json"))
    assert metrics["unlabelled"] == {"all": 100, "old": 100, "new": 100} and metrics["task_agnostic"]["base"] == 100
    assert metrics["novel_classes"] == description["settings"]["num_novel_classes"] == 3
    assert description["requested"] == {"num_base_classes": None, "num_novel_classes": "auto"}
    assert not list(album.glob("run/*.pt")) and not (album / "run/pretrained.safetensors").exists()


def stripes(angle, rng):
    """Only the direction of its stripes tells its class. Their colours, width and phase are random."""
    across, down = np.meshgrid(np.arange(32), np.arange(32))
    wave = np.sin((across * np.cos(angle) + down * np.sin(angle)) * rng.uniform(0.7, 1.1) + rng.uniform(0, 7))
    pixels = rng.uniform(60, 195, 3) + rng.uniform(25, 55) * wave[..., None] + rng.normal(0, 4, (32, 32, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


class Slopes(nn.Module):
    """How steeply the picture changes in each of twelve directions."""

    def forward(self, images):
        down, across = torch.gradient(images.mean(1), dim=(1, 2))
        angles = torch.arange(12)[:, None, None, None] * torch.pi / 12
        return (across * angles.cos() + down * angles.sin()).square().mean((2, 3)).T


def test_classes_that_no_colour_separates_are_found_only_with_an_encoder_that_sees_them(tmp_path):
    rng = np.random.default_rng(0)
    for folder, counts in ("known", [20, 20]), ("pile", [10, 10, 40, 25]):
        for number, count in enumerate(counts):
            (tmp_path / folder / str(number)).mkdir(parents=True)
            for _ in range(count):
                stripes(number * np.pi / 4, rng).save(tmp_path / folder / f"{number}/{rng.integers(10**9)}.png")

    def accuracy(encoder, out):
        settings = {"truth": tmp_path / "pile", "image_size": 32, "num_novel_classes": 2}
        config = album_config(tmp_path, "unused", tmp_path / out, **settings)
        return comex_fast.train(config, encoder=encoder)["unlabelled"]["all"]

    assert accuracy(Slopes(), "slopes") == 100
    assert accuracy(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), "colours") < 55


def test_photos_cache_one_augmented_view_unless_told_otherwise():
    def views(**settings):
        return comex_fast.preset(labelled="known", unlabelled="pile", **settings).architecture.frozen_views

    assert (views(), views(frozen_views=4), views(recipe="last-blocks"), views(name="small")) == (1, 4, 0, 0)


def test_neither_truth_nor_the_piles_folders_steer_training(album, dinov2, tmp_path):
    shutil.copytree(album / "pile", tmp_path / "pile")
    config = album_config(album, dinov2, tmp_path / "run", unlabelled=tmp_path / "pile")
    for name, other in ("large", "large too"), ("small", "small too"):
        (tmp_path / "pile" / name).rename(tmp_path / "pile" / other)
    assert "unlabelled" not in comex_fast.train(config)
    assert_same_weights(album / "run", tmp_path / "run")
    assert comex_fast.evaluate(tmp_path / "run", truth=tmp_path / "pile")["unlabelled"]["all"] == 100


def test_the_same_command_resumes_and_another_count_is_refused(album, dinov2, tmp_path):
    run = shutil.copytree(album / "run", tmp_path / "run")
    (run / "model.safetensors").unlink()
    for _ in range(2):
        assert comex_fast.train(album_config(album, dinov2, run))["novel_classes"] == 3
    assert_same_weights(album / "run", run)
    with pytest.raises(InputError, match="--num-novel-classes was auto, is now 4"):
        comex_fast.train(album_config(album, dinov2, run, num_novel_classes=4))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_given_count_is_kept(count, album, dinov2, tmp_path):
    comex_fast.train(album_config(album, dinov2, tmp_path, num_novel_classes=count))
    assert comex_fast.load(tmp_path).labels == KNOWN + [f"novel-{number}" for number in range(count)]
    assert answers_by_folder(tmp_path)["café"] == {("café", "base"): 8}


def test_joining_copies_of_photos_brings_the_count_within_two(album, dinov2, tmp_path):
    pile = shutil.copytree(album / "pile", tmp_path / "pile")
    for path in sorted(pile.glob("*/*"))[::8]:
        for copy in range(15):
            shutil.copy(path, path.with_stem(f"{path.stem} ({copy})"))
    joined = comex_fast.train(album_config(album, dinov2, tmp_path / "run", unlabelled=pile, truth=pile))
    assert abs(joined["novel_classes"] - 3) <= 2
    assert joined["unlabelled"]["all"] == joined["unlabelled_survey"]["all"] == 100


def test_an_image_of_no_class_is_not_trained_on_and_gets_no_label(album, dinov2, tmp_path, monkeypatch, caplog):
    survey, trained = fitting.survey, []
    monkeypatch.setattr(
        fitting, "survey", lambda *args: (found := survey(*args))._replace(labels=np.append(-1, found.labels[1:]))
    )
    monkeypatch.setattr(fitting, "fit_readout", lambda _, features, labels: trained.append(len(labels)))
    metrics = comex_fast.train(album_config(album, dinov2, tmp_path))
    first, *others = read_rows(tmp_path / "assignments.csv")
    assert (first["label"], first["kind"]) == ("", "rejected") and all(row["label"] for row in others)
    assert trained == [len(list(album.glob("known/*/*"))) - metrics["images"]["base_test"] + len(others)]
    assert "1 images seem to be of no class" in caplog.text


def test_a_picture_unlike_every_class_is_rejected_by_its_familiarity(album, tmp_path):
    stranger, own = tmp_path / "stranger.png", sorted(album.glob("pile/*/*"))
    photo(3).save(stranger)
    classifier = comex_fast.load(album / "run")
    assert classifier.familiarity(stranger) == [0] and np.median(classifier.familiarity(own)) > 0.3
    flags = ["--reject-unfamiliar", "0.02", "--out", tmp_path / "labels.csv"]
    assert main(list(map(str, ["predict", album / "run", stranger, *own, *flags]))) == 0
    first, *others = (row["kind"] == "rejected" for row in read_rows(tmp_path / "labels.csv"))
    assert first and np.mean(others) < 0.1


def test_a_run_without_a_familiarity_says_so():
    with pytest.raises(InputError, match="no familiarity score"):
        comex_fast.load(Path(__file__).parent / "runs/format-1").predict(photo(0), reject_unfamiliar=0.05)


def test_a_pile_with_nothing_new(album, dinov2, tmp_path, caplog):
    config = album_config(album, dinov2, tmp_path, unlabelled=album / "pile/café", report=True)
    assert comex_fast.train(config)["novel_classes"] == 0
    assert answers_by_folder(tmp_path) == {"café": {("café", "base"): 8}}
    assert "No novel class was found" in caplog.text


def test_one_labelled_image_and_two_others_from_the_command_line(dinov2, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for seed, name in enumerate(["café", "large", "small"]):
        scene(name, seed).save(f"photos/{seed}.png")
    Path("labels.csv").write_text("path,label\nphotos/0.png,cat\n")
    flags = f"--labelled labels.csv --unlabelled photos --encoder {dinov2} --image-size 16"
    assert main(["train", *flags.split()]) == 0
    assert "no labels to score against" in capsys.readouterr().out
    monkeypatch.chdir("runs")
    assert main(["report", "frozen-seed0"]) == 0
    assert len(read_rows(Path("frozen-seed0/assignments.csv"))) == 2


@pytest.mark.parametrize(("blocks", "first_tuned"), [(1, "layer.1."), (None, "cls_token")])
def test_tuning_changes_the_encoder_from_the_chosen_block_on(blocks, first_tuned, album, dinov2, tmp_path):
    config = album_config(
        album, dinov2, tmp_path, recipe="last-blocks", epochs=2, pretrain_epochs=1, tune_blocks=blocks
    )
    comex_fast.train(config)
    before, after = build_encoder(dinov2, Preprocessing(16)).state_dict(), load_file(tmp_path / "model.safetensors")
    changed = [name for name, tensor in before.items() if not torch.equal(tensor, after[f"encoder.{name}"])]
    assert first_tuned in changed[0] and changed[-1] == list(before)[-1]
