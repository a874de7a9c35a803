"""What a researcher changes is what answers, and a run can be repeated, split anew and taken apart."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_tensor

import comex_fast
from comex_fast import InputError, preset
from comex_fast.data.finding.sources import load_benchmark
from helpers import (
    album_config,
    assert_same_weights,
    command,
    labels_of,
    photo,
    read_rows,
    scene,
    tiny,
    tiny_flags,
    write_tree,
)


def test_a_run_on_photos_trains_nothing_and_says_so(album, dinov2, tmp_path, caplog):
    metrics = comex_fast.train(album_config(album, dinov2, tmp_path, epochs=3))
    assert (metrics["method"], metrics["labels_from"]) == ("none", "survey") and "--epochs has no effect" in caplog.text
    assert "Heads agree" not in (album / "run/report.html").read_text()
    with pytest.raises(InputError, match="equal rows: --queue-size has no effect"):
        comex_fast.sweep(album_config(album, dinov2, tmp_path / "sweep"), [0], {"queue_size": [0, 8]})


def test_a_method_s_own_heads_answer(album, dinov2, tmp_path):
    config = album_config(
        album, dinov2, tmp_path, truth=album / "pile", labels_from="heads", batch_size=32, calibrate=False
    )
    summary = comex_fast.sweep(config, [0, 1], {"method": ["comex", "uno"], "epochs": [0, 2]})
    confidences = {
        tuple(row["confidence"] for row in read_rows(file)) for file in tmp_path.glob("*/seed0/assignments.csv")
    }
    assert len(confidences) >= 3 and "heads" in summary.table and "uno" in (tmp_path / "summary.tex").read_text()
    assert {(row["method"], row["seed"]) for row in read_rows(tmp_path / "runs.csv")} == {
        (method, seed) for method in ("comex", "uno") for seed in "01"
    }
    assert preset(labelled="a", unlabelled="b", method="uno").has_heads


def test_a_caller_s_targets_replace_the_pseudo_labels(tmp_path):
    seen = []

    def by_index(batch):
        seen.append((int(batch.epoch), batch.projections.shape))
        return (batch.indices[len(batch.labels) :] >= 0).long() * 3

    comex_fast.train(tiny(tmp_path, epochs=4), targets=by_index)
    assert {label for label in labels_of(tmp_path).values() if label.startswith("novel")} == {"novel-3"}
    assert sorted(set(seen)) == [(epoch, (2, 2, 32, 8)) for epoch in range(4)]
    with pytest.raises(InputError, match="targets"):
        comex_fast.train(tiny(tmp_path, epochs=4), targets=lambda batch: batch.labels)


def test_any_classes_can_be_base_and_partly_labelled(tmp_path):
    data = write_tree(tmp_path, train=10)
    task, truth = load_benchmark(
        preset(data_dir=data, base_classes=["dog", "bee"], labelled_share=0.5).data, tmp_path / ".c"
    )
    assert (sorted(task.base_names), truth.novel_names) == (["bee", "dog"], ["ant", "cat"])
    assert np.bincount(task.base_labels).tolist() == [5, 5] and np.bincount(truth.novel_labels).tolist() == [
        5,
        5,
        10,
        10,
    ]


def test_cub_is_read_as_it_is_distributed(tmp_path):
    names = [f"00{kind}.Bird/{number}.jpg" for kind in (1, 2) for number in range(3)]
    for seed, name in enumerate(names):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        photo(seed).save(tmp_path / "images" / name)
    (tmp_path / "images.txt").write_text("".join(f"{number} {name}\n" for number, name in enumerate(names, 1)))
    (tmp_path / "train_test_split.txt").write_text(
        "".join(f"{number} {int(number % 3 > 0)}\n" for number in range(1, 7))
    )
    task, truth = load_benchmark(
        preset(data_dir=tmp_path, num_base_classes=1, num_novel_classes=1).data, tmp_path / ".c"
    )
    assert (len(task.base), len(task.novel)) == (2, 2) and {task.images.file_name(row) for row in truth.test} == {
        "2.jpg"
    }


def test_a_list_can_be_the_pile_and_any_labelled_set_can_be_scored(album, dinov2, tmp_path):
    with (tmp_path / "pile.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Path"], *([path] for path in album.glob("pile/*/*"))])
    comex_fast.train(album_config(album, dinov2, tmp_path / "run", unlabelled=tmp_path / "pile.csv"))
    assert labels_of(tmp_path / "run") == labels_of(album / "run")
    shutil.copytree(album / "pile/small", tmp_path / "new/small")
    for seed, name in enumerate(["café", "large", "small"] * 2, 9000):
        (tmp_path / "new" / name).mkdir(exist_ok=True)
        scene(name, seed).save(tmp_path / f"new/{name}/{seed}.png")
    metrics = comex_fast.evaluate(tmp_path / "run", on=tmp_path / "new")
    assert metrics["unseen"]["all"] == 100 and sum(metrics["images"].values()) == 6


def test_a_run_s_own_config_repeats_it(tmp_path):
    assert command("train", *tiny_flags(tmp_path / "first", seed=5)) == 0
    assert command("train", "--config", tmp_path / "first/config.json", "--out", tmp_path / "second") == 0
    assert_same_weights(tmp_path / "first", tmp_path / "second")
    assert {"command", "commit"} <= json.loads((tmp_path / "first/config.json").read_text()).keys()


def test_the_exported_encoder_gives_the_run_s_features(tmp_path):
    comex_fast.train(tiny(tmp_path / "run", encoder="resnet18", epochs=0))
    assert command("export", tmp_path / "run", "--format", "encoder", "--out", tmp_path / "encoder.pt2") == 0
    pictures = [photo(seed, (8, 8)) for seed in range(3)]
    features = torch.export.load(tmp_path / "encoder.pt2").module()(torch.stack(list(map(to_tensor, pictures))))
    expected = comex_fast.embed(pictures, tmp_path / "run", device="cpu", precision="fp32")
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)


def test_another_method_or_recipe_brings_its_settings():
    assert preset("cifar10", seed=3).with_settings(method="uno") == preset("cifar10", seed=3, method="uno")
    assert preset("cifar10").with_settings(recipe="fast") == preset("cifar10", recipe="fast")


def test_a_moved_sweep_resumes(tmp_path):
    comex_fast.sweep(tiny(tmp_path / "here", epochs=1), [0])
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    for name in "metrics.json", "model.safetensors":
        (moved / "default/seed0" / name).unlink()
    assert comex_fast.sweep(tiny(moved, epochs=1), [0]).table and (moved / "default/seed0/metrics.json").exists()
