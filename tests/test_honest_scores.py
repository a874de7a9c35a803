"""A score is never better than the answers that a user gets, and nothing that a run was given is dropped or leaks."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import comex_fast
from comex_fast import InputError, preset
from comex_fast.io.csv_output import write_csv
from comex_fast.jobs.opening import read_task
from comex_fast.methods.simgcd import Prototypes
from comex_fast.training.phases import plan_discovery
from helpers import (
    KNOWN,
    album_config,
    command,
    labels_of,
    photo,
    read_rows,
    scene,
    thawed,
    tiny,
    trainer_for,
    write_tree,
)

HALVES = {"num_base_classes": 2, "num_novel_classes": 2}
STORED = {"target_epochs": 2, "views": 1, "queue_size": 0, "base_share": 0.375, "head_epochs": 30}


def new_scenes(root, folders):
    """Each folder gets ten pictures of the class that it is mapped to."""
    for number, (folder, name) in enumerate(folders.items()):
        (root / folder).mkdir(parents=True)
        for seed in range(9000 + 10 * number, 9010 + 10 * number):
            scene(name, seed).save(root / folder / f"{seed}.png")
    return root


def test_folders_that_hold_each_other_s_known_classes_score_nothing(album, tmp_path):
    swapped = new_scenes(tmp_path, {KNOWN[1]: KNOWN[2], KNOWN[2]: KNOWN[1]})
    metrics = comex_fast.evaluate(album / "run", on=swapped)
    assert metrics["unseen"]["all"] == 0 and metrics["unseen_matched"]["all"] == 100


@pytest.mark.parametrize("folders", [{"heron": "medium", "egret": "large"}, {"heron": "large", "café": "café"}])
def test_the_score_of_named_classes_is_the_agreement_of_predict(album, tmp_path, folders):
    run, photos = shutil.copytree(album / "run", tmp_path / "run"), new_scenes(tmp_path / "new", folders)
    (run / "names.csv").write_text("cluster,name\nnovel-0,heron\nnovel-1,egret\n")
    paths = sorted(photos.glob("*/*"))
    agreeing = [
        own.label == path.parent.name for own, path in zip(comex_fast.load(run).predict(paths), paths, strict=True)
    ]
    assert comex_fast.evaluate(run, on=photos)["unseen"]["all"] == 5 * sum(agreeing)


def test_the_pile_s_known_classes_are_right_only_under_their_own_names(own_album):
    truth = [
        (str(path), {KNOWN[0]: "café", "café": KNOWN[0]}.get(path.parent.name, path.parent.name))
        for path in own_album.glob("pile/*/*")
    ]
    write_csv(own_album / "truth.csv", ["path", "label"], truth)
    assert comex_fast.evaluate(own_album / "run", truth=own_album / "truth.csv")["unlabelled"]["old"] == 0


@pytest.mark.parametrize("flags", [["--pixels", "--size", 8], ["--size", 16]], ids=["pixels", "shrunk"])
def test_the_files_behind_a_pack_are_not_unseen(tmp_path, flags):
    data = write_tree(tmp_path / "data")
    assert command("pack", data, tmp_path / "pack", *flags) == 0
    comex_fast.train(tiny(tmp_path / "run", data_dir=tmp_path / "pack", **HALVES))
    (tmp_path / "pack").unlink()
    with pytest.raises(InputError, match="has not trained on"):
        comex_fast.evaluate(tmp_path / "run", on=data / "train")
    assert sum(comex_fast.evaluate(tmp_path / "run", on=data / "test")["images"].values()) == 8


def test_files_with_the_pixels_of_a_dataset_are_not_unseen(tmp_path):
    pictures = [photo(seed, (8, 8)) for seed in range(12)]
    labelled = [(picture, "ab"[place % 2]) for place, picture in enumerate(pictures[:6])]
    comex_fast.train(
        tiny(tmp_path / "run", num_novel_classes=2, held_out=0.0), labelled=labelled, unlabelled=pictures[6:]
    )
    (tmp_path / "files/a").mkdir(parents=True)
    for place, picture in enumerate(pictures):
        picture.save(tmp_path / f"files/a/{place}.png")
    with pytest.raises(InputError, match="has not trained on"):
        comex_fast.evaluate(tmp_path / "run", on=tmp_path / "files")


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A run with all labels of digits 0 to 4, and its pretraining in two files that have left its folder."""
    root = tmp_path_factory.mktemp("pretrained")
    comex_fast.train(tiny(root / "run", epochs=0))
    shutil.copy(root / "run/pretrained.safetensors", root)
    assert command("export", root / "run", "--format", "official", "--out", root / "run.cp") == 0
    return root


@pytest.mark.parametrize("source", ["run", "pretrained.safetensors", "run.cp"])
@pytest.mark.parametrize(
    "settings", [{"base_classes": list("56789")}, {"labelled_share": 0.5}], ids=["classes", "share"]
)
def test_a_pretraining_with_other_labels_is_refused(pretrained, source, settings, tmp_path):
    with pytest.raises(InputError, match="would leak"):
        comex_fast.train(tiny(tmp_path, pretrained=pretrained / source, **settings))
    assert not (tmp_path / "config.json").exists()


def test_a_config_that_inherits_such_a_pretraining_is_refused(pretrained, tmp_path, capsys):
    comex_fast.train(tiny(tmp_path / "first", pretrained=pretrained / "run", epochs=0))
    flags = "--config", tmp_path / "first", "--out", tmp_path / "second", "--base-classes", *"56789"
    assert command("train", *flags) == 2 and "would leak" in capsys.readouterr().err


def test_a_pretraining_that_had_the_held_out_photos_is_refused(album, tmp_path):
    photos = {"labelled": album / "known", "unlabelled": album / "pile", "train_per_class": None, "epochs": 0}
    comex_fast.train(tiny(tmp_path / "first", **photos, held_out=0.0))
    with pytest.raises(InputError, match="had the labels of 12 images"):
        comex_fast.train(tiny(tmp_path / "second", **photos, pretrained=tmp_path / "first"))


@pytest.mark.parametrize("flags", [["--pixels", "--size", 8], ["--size", 8]], ids=["pixels", "shrunk"])
def test_a_pack_that_is_smaller_than_the_input_is_refused(tmp_path, flags):
    assert command("pack", write_tree(tmp_path / "data"), tmp_path / "pack", *flags) == 0
    with pytest.raises(InputError, match=r"8 px, and --image-size is 16"):
        comex_fast.train(tiny(tmp_path / "run", data_dir=tmp_path / "pack", image_size=16, **HALVES))


def test_a_pack_of_pictures_at_their_own_size_may_be_enlarged_as_their_files_may(tmp_path):
    assert command("pack", write_tree(tmp_path / "data", size=(8, 8)), tmp_path / "pack", "--pixels") == 0
    assert comex_fast.train(tiny(tmp_path / "run", data_dir=tmp_path / "pack", image_size=16, **HALVES))["task_aware"]


@pytest.mark.parametrize("settings", [{"base_classes": KNOWN[:2]}, {"num_base_classes": 2}], ids=["named", "counted"])
def test_the_other_labelled_folders_are_novel(album, dinov2, tmp_path, settings):
    comex_fast.train(album_config(album, dinov2, tmp_path, **settings))
    labels = Counter(label for path, label in labels_of(tmp_path).items() if "/known/café/" in path)
    assert labels.total() == 20 and all(label.startswith("novel-") for label in labels)
    comex_fast.evaluate(tmp_path)
    assert len(labels_of(tmp_path)) == 151


def test_a_caller_s_targets_outlast_the_last_fit_of_the_heads(tmp_path):
    config = tiny(tmp_path, **STORED)
    with trainer_for(config) as (trainer, _):
        scrambled = torch.from_numpy(read_task(config, trainer.machine)[1].novel_labels) % 2

    comex_fast.train(config, targets=lambda batch: scrambled[batch.indices[len(batch.labels) :]])
    assert {label for label in labels_of(tmp_path).values() if label.startswith("novel")} == {"novel-0", "novel-1"}


@pytest.mark.parametrize("code", ["extra_loss", "targets", "encoder"])
def test_the_config_of_a_run_with_code_of_its_own_is_refused(code, tmp_path, capsys):
    given = {
        "extra_loss": lambda batch: 0 * batch.features.sum(),
        "targets": lambda batch: batch.indices[len(batch.labels) :] % 5,
        "encoder": torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 8)),
    }
    comex_fast.train(tiny(tmp_path / "first", epochs=1), **{code: given[code]})
    assert command("train", "--config", tmp_path / "first", "--out", tmp_path / "second") == 2
    assert f"its own {code}" in capsys.readouterr().err


def test_each_method_of_a_sweep_trains_and_starts_from_the_graph(dinov2, tmp_path, monkeypatch):
    started, start = [], Prototypes.start_from
    monkeypatch.setattr(Prototypes, "start_from", lambda *given: started.append(start(*given)))
    data = {"data_dir": write_tree(tmp_path / "data", train=12), "labelled_share": 0.5, **HALVES}
    small = {"encoder": dinov2, "image_size": 16, "epochs": 1, "pretrain_epochs": 1, "report": False}
    methods = ["comex", "uno", "simgcd"]
    summary = comex_fast.sweep(preset("frozen", **data, **small, out=tmp_path / "sweep"), [0], {"method": methods})
    assert [(runs[0]["method"], runs[0]["labels_from"]) for runs in summary.runs.values()] == [
        (method, "heads") for method in methods
    ]
    assert len(started) == 1


def test_a_run_that_finds_no_novel_class_scores_none(album, dinov2, tmp_path):
    rows = [(str(path), "large" if place % 4 else "small") for place, path in enumerate(album.glob("pile/café/*"))]
    write_csv(table := tmp_path / "pile.csv", ["path", "label"], rows)
    metrics = comex_fast.train(album_config(album, dinov2, tmp_path / "run", unlabelled=table, truth=table))
    assert (metrics["novel_classes"], metrics["task_aware"]["novel_train"], metrics["kmeans"]) == (0, 0, {})


@pytest.mark.parametrize("recipe", ["best", "tuned"])
def test_pictures_that_do_not_decode_are_left_out_before_anything_is_fitted(album, dinov2, tmp_path, recipe):
    root = shutil.copytree(album, tmp_path / "album", ignore=shutil.ignore_patterns("run"))
    settings = {"recipe": recipe, "epochs": 1, "guard": False, "compile": False} if recipe == "tuned" else {}
    count = comex_fast.train(album_config(root, dinov2, root / "clean", **settings))["novel_classes"]
    for seed in range(14):
        file = root / ("pile/small" if seed else "known/café") / f"bad{seed}.png"
        photo(seed).save(file)
        file.write_bytes((content := file.read_bytes())[:60] + bytes(200) + content[260:])
    for _ in range(2):
        metrics = comex_fast.train(album_config(root, dinov2, root / "run", **settings))
        assert labels_of(root / "run") == labels_of(root / "clean") and metrics["novel_classes"] == count
        assert sorted(Path(row["path"]).stem[:3] for row in read_rows(root / "run/skipped.csv")) == ["bad"] * 14


def test_an_epoch_of_tuning_follows_the_pile(tmp_path):
    with trainer_for(tiny(tmp_path, num_base_classes=1, num_novel_classes=9, train_per_class=130)) as (_, task):
        assert plan_discovery(task, preset("frozen", recipe="tuned"), 1).sampler.steps_per_epoch == 1300 // 128
    assert preset("cifar100-20", method="simgcd").objective.entropy_weight == 4


def test_tuning_leaves_the_last_norm_and_decays_no_bias(tmp_path):
    root = thawed("reviewed", tmp_path / "photos")
    settings = {"recipe": "tuned", "epochs": 2, "guard": False, "compile": False, "weight_decay": 5.0}
    comex_fast.train(album_config(root, root / "encoder", tmp_path / "run", **settings))
    before, after = (load_file(tmp_path / f"run/{name}.safetensors") for name in ("pretrained", "model"))
    assert all(before[name].equal(after[name]) for name in before if ".layernorm." in name)
    gain = next(name for name in before if name.endswith("norm2.weight"))
    assert not after[gain].equal(before[gain]) and after[gain].norm() > 0.95 * before[gain].norm()
