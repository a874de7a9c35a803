"""Inputs as people really have them give the right result, or a message that names the cause."""

import shutil
import signal
import sqlite3
import unicodedata

import numpy as np
import pytest
from torch.utils.data import random_split
from torchvision.datasets import ImageFolder

import comex_fast
from comex_fast import InputError, preset
from comex_fast.data.finding.datasets import read_labelled_dataset
from comex_fast.data.finding.index import list_files
from comex_fast.data.finding.labels import read_labelled
from comex_fast.errors import Stopped
from comex_fast.training.phases import plan_discovery
from comex_fast.training.step import Step
from helpers import KNOWN, album_config, command, labels_of, photo, read_rows, tiny, tiny_flags, trainer_for


def sizes_of(dataset, cache):
    return {name: len(images) for name, images in read_labelled_dataset(dataset, cache)[0].items()}


def test_a_dataset_s_classes_keep_their_own_names(album, tmp_path):
    class Numbered(list):
        classes, class_to_idx = ("ant", "bee"), (("ant", 1), ("bee", 0))

    dataset = Numbered((photo(seed), int(seed > 0)) for seed in range(3))
    dataset.class_to_idx = dict(dataset.class_to_idx)
    assert sizes_of(dataset, tmp_path) == {"ant": 2, "bee": 1}
    assert list(sizes_of(random_split(ImageFolder(album / "known"), [55, 5])[0], tmp_path)) == KNOWN


def test_rows_may_be_dicts(tmp_path):
    rows = [{"image": photo(seed), "label": "ab"[seed % 2]} for seed in range(3)]
    assert sizes_of(rows, tmp_path) == {"a": 2, "b": 1}
    with pytest.raises(InputError, match="zip"):
        sizes_of({"image": [photo(0)], "label": ["a"]}, tmp_path)


def test_one_array_is_one_picture(dinov2):
    assert len(comex_fast.embed(np.asarray(photo(0)), dinov2, 16)) == 1


def test_a_damaged_record_is_encoded_again(album, dinov2, tmp_path, encoded):
    before = comex_fast.embed(album / "pile/café", dinov2, 16, tmp_path)
    with sqlite3.connect(tmp_path / "features.sqlite") as database:
        database.execute("UPDATE records SET feature = zeroblob(length(feature)) WHERE rowid = 3")
    assert (comex_fast.embed(album / "pile/café", dinov2, 16, tmp_path) - before).abs().max() < 0.1
    assert len(encoded) == 8 + 1


@pytest.mark.parametrize("inside", ["known", "pile"])
def test_a_run_s_folder_is_never_input(inside, album, dinov2, tmp_path):
    root = shutil.copytree(album, tmp_path / "album", ignore=shutil.ignore_patterns("run"))
    for run in "run", "run", "other":
        comex_fast.train(album_config(root, dinov2, root / inside / run))
    assert len(labels_of(root / inside / "other")) == 131 and not read_rows(root / inside / "other/skipped.csv")


def test_folders_that_are_nested_without_end_are_refused(tmp_path):
    folder = tmp_path
    for _ in range(1100):
        (folder := folder / "a").mkdir()
    photo(0).save(folder / "0.png")
    try:
        with pytest.raises(InputError, match="nested over 100 deep"):
            list_files(tmp_path)
    finally:  # pytest's own cleaning would recurse.
        (folder / "0.png").unlink()
        for parent in [folder, *folder.parents][:1100]:
            parent.rmdir()


def test_two_spellings_of_an_accent_are_one_class(tmp_path):
    for seed, form in enumerate(["NFC", "NFD"]):
        (folder := tmp_path / unicodedata.normalize(form, "café")).mkdir(exist_ok=True)
        photo(seed).save(folder / f"{seed}.png")
    assert [len(images) for images in read_labelled(str(tmp_path), "--labelled", tmp_path / ".c").values()] == [2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mean nan nan nan", "--mean"),
        ("--num-heads 1000 --hidden-dim 65536", "--num-heads"),
        ("--data-dir a\0b", "NUL"),
    ],
)
def test_what_cannot_work_is_refused_at_once(flags, words, tmp_path, capsys):
    assert command("train", *flags.split(), "--out", tmp_path) == 2 and words in capsys.readouterr().err


@pytest.mark.parametrize("name", ["kmeans.safetensors", "metrics.json", "cost.json"])
def test_what_can_be_made_again_is(name, own_album, tmp_path):
    comex_fast.train(tiny(tmp_path / "digits"))
    for run in own_album / "run", tmp_path / "digits":
        (run / name).write_text("{") if name == "cost.json" else (run / name).unlink(missing_ok=True)
    assert comex_fast.refine(own_album / "run")["unlabelled"]["all"] == 100
    assert comex_fast.evaluate(tmp_path / "digits")["task_aware"]["novel_train"] > 20


def test_a_cut_model_is_named(own_album, capsys):
    model = own_album / "run/model.safetensors"
    model.write_bytes(model.read_bytes()[:-9])
    assert command("refine", model.parent) == 2 and "model.safetensors is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--muon-lr 0.2", "--entropy-weight 1"])
def test_a_flag_without_effect_is_named(flags, tmp_path, capsys):
    assert command("train", *tiny_flags(tmp_path, epochs=0), *flags.split()) == 0
    assert f"{flags.split()[-2]} has no effect" in capsys.readouterr().err


def test_the_warm_up_shrinks_with_the_run():
    with trainer_for(tiny("unused")) as (_, task):
        rates = [plan_discovery(task, preset("cifar10", epochs=5), 1).learning_rate(epoch) for epoch in range(5)]
    assert max(rates) == 0.2 and rates[-1] < 0.05


def test_slurm_s_warning_saves_the_run_which_names_its_step(tmp_path, monkeypatch, caplog):
    call = Step.__call__
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Step, "__call__", lambda *own: (call(*own), signal.raise_signal(signal.SIGUSR1)))
        comex_fast.train(tiny(tmp_path))
    with caplog.at_level("INFO", "comex_fast"):
        comex_fast.train(tiny(tmp_path))
    assert "Resuming pretraining at step 1 of 2" in caplog.text
