"""With no flag, nothing of a user's is replaced, shown to others, mislabelled or dropped in silence."""

import csv
import json
import shutil
import stat
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import comex_fast
from comex_fast import InputError, preset
from comex_fast.data.finding import index
from comex_fast.features import sources
from helpers import (
    KNOWN,
    PILE,
    album_config,
    command,
    labels_of,
    more_photos,
    photo,
    photos_of,
    read_rows,
    scene,
    tiny,
    write_tree,
)


@pytest.fixture
def run(album, tmp_path):
    return shutil.copytree(album / "run", tmp_path / "run")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["predict", "{pile}"], "labels.csv"),
        (["export", "--format", "encoder"], "model.pt2"),
        (["export", "--format", "onnx"], "model.onnx"),
    ],
)
def test_only_the_product_s_own_output_is_replaced(words, name, album, tmp_path, capsys):
    (out := tmp_path / name).write_text("path,label\nmine.jpg,owl\n")
    words = [words[0], album / "run", *(word.format(pile=album / "pile/café") for word in words[1:]), "--out", out]
    assert command(*words) == 2 and "left alone" in capsys.readouterr().err
    assert out.read_text() == "path,label\nmine.jpg,owl\n"
    if name.endswith(".csv"):
        out.unlink()
        assert command(*words) == command(*words) == 0
        out.write_text(edited := out.read_text().replace("café", "owl"))
        assert command(*words) == 2 and out.read_text() == edited


@pytest.mark.parametrize("name", ["names.csv", "report.html", "metrics.json"])
def test_a_run_does_not_begin_over_a_user_s_files(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        comex_fast.train(tiny(tmp_path))
    assert (tmp_path / name).read_text() == "mine"


def test_the_report_names_no_place_on_the_disk(own_album, dinov2, tmp_path):
    comex_fast.refine(own_album / "run", add=more_photos(tmp_path / "later", 9000, black=20))
    shutil.rmtree(tmp_path / "later")
    comex_fast.evaluate(own_album / "run", report=True)
    page = (own_album / "run/report.html").read_text()
    assert str(tmp_path.parent) not in page and str(Path(dinov2).parent) not in page and "large/" in page


def test_the_cache_is_private_and_a_rewritten_file_keeps_its_mode(run, album, dinov2, tmp_path):
    comex_fast.embed(album / "pile/café", dinov2, 16, tmp_path / "cache")
    assert mode(tmp_path / "cache") == 0o700
    files = [run / name for name in ("report.html", "assignments.csv", "pile.safetensors", "names.csv")]
    for file in files:
        file.chmod(0o600)
    comex_fast.open_review(run).rename("novel-0", "heron")
    assert command("report", run) == 0 and {mode(file) for file in files} == {0o600}


def test_photos_of_no_class_are_rejected_and_new_photos_of_its_classes_are_not(album, tmp_path):
    more_photos(tmp_path / "new", 9000, black=10, white=10, yellow=60, cyan=60, green=60)
    assert command("predict", album / "run", tmp_path / "new", "--out", tmp_path / "out.csv") == 0
    rejected = {"black": [], "white": [], "yellow": [], "cyan": [], "green": []}
    for row in read_rows(tmp_path / "out.csv"):
        rejected[Path(row["path"]).parent.name].append(row["kind"] == "rejected" and not row["label"])
    assert all(rejected.pop("black") + rejected.pop("white")) and np.mean(list(rejected.values())) < 0.12


def test_a_threshold_loses_its_own_share_of_new_photos(album):
    names = [*KNOWN * 16, *Counter(PILE).elements()] * 2  # The share is of all the run's classes together.
    new = [scene(name, seed, (20 + seed % 7, 20 + seed % 11)) for seed, name in enumerate(names, 900)]
    answers = comex_fast.load(album / "run").predict(new, reject_unfamiliar=0.2)
    assert np.mean([answer.kind == "rejected" for answer in answers]) == pytest.approx(0.2, abs=0.1)


def test_predict_agrees_with_the_assignments_and_rejects_what_was_discarded(run):
    review, paths = comex_fast.open_review(run), list(labels_of(run))
    review.discard(photos_of(run, "small") + photos_of(run, "large")[:1])
    review.move(photos_of(run, "medium")[:1], "café")
    comex_fast.refine(run)
    answers, labels = comex_fast.load(run).predict(paths), labels_of(run)
    assert [answer.label for answer in answers] == [labels.get(path, "") for path in paths]
    assert sum(answer.kind == "rejected" for answer in answers) == 16


def test_a_benchmark_is_calibrated_and_reports_the_paper_s_protocol_too(tmp_path):
    assert all(preset(name).prediction.calibrate for name in ("cifar10", "cifar100-50", "imagenet-a"))
    metrics = comex_fast.train(tiny(tmp_path, train_per_class=40, test_per_class=20, pretrain_epochs=3, base_share=0.2))
    assert metrics["task_agnostic"]["base"] > metrics["task_agnostic_uncalibrated"]["base"] + 10
    assert metrics["task_agnostic_official"].keys() == {"base", "novel", "all"}


def test_a_copy_of_a_labelled_photo_has_its_label_and_is_not_trained_on(album, dinov2, tmp_path):
    known, copies = shutil.copytree(album / "known", tmp_path / "known"), sorted(album.glob("pile/large/*"))[:10]
    for path in copies:
        shutil.copy(path, known / "café")
    comex_fast.train(album_config(album, dinov2, tmp_path / "run", labelled=known))
    labels, survey = labels_of(tmp_path / "run"), comex_fast.open_review(tmp_path / "run").run.read_manifest()
    assert [labels[str(path)] for path in copies] == ["café"] * 10 and (survey.roles == -1).sum() == len(labels) - 10


def test_no_class_of_a_data_set_is_dropped_unasked(tmp_path, capsys):
    data = write_tree(tmp_path / "data", [f"class{number}" for number in range(12)], train=2, test=1)
    for words in [], ["--preset", "cifar10"]:
        assert command("train", *words, "--data-dir", data, "--out", tmp_path / "run") == 2
        assert "has 12 classes" in capsys.readouterr().err and not (tmp_path / "run/config.json").exists()


def test_every_input_file_is_in_an_output_or_is_listed(album, dinov2, tmp_path):
    root = shutil.copytree(album, tmp_path / "album", ignore=shutil.ignore_patterns("run"))
    photo(1).save(root / "known/loose.jpg")
    (root / "pile/broken.jpg").write_text("no")
    comex_fast.train(album_config(root, dinov2, root / "run"))
    (gone := Path(photos_of(root / "run", "small")[0])).unlink()
    comex_fast.sort(root / "run", root / "sorted")
    reasons = {row["path"]: row["reason"] for row in read_rows(root / "sorted/skipped.csv")}
    assert reasons.keys() == {str(root / "known/loose.jpg"), str(root / "pile/broken.jpg"), str(gone)}
    assert all(reasons.values()) and len(list(root.glob("sorted/*/*"))) == 130


@pytest.mark.parametrize("away", ["pile/small", "pile"])
def test_a_folder_that_is_away_for_a_while_stops_the_run_so_that_it_resumes(away, album, dinov2, tmp_path, monkeypatch):
    root = shutil.copytree(album, tmp_path / "album", ignore=shutil.ignore_patterns("run"))
    config, encode = (
        album_config(root, dinov2, root / "run", cache_dir=tmp_path / "cache"),
        sources.StoredFeatures._encode,
    )

    monkeypatch.setattr(index, "_MOST_DECODED", 0)  # As for photos of a usual size, which are read again.

    def vanishing(*arguments, **options):
        if (root / away).exists():
            (root / away).rename(root / "away")
        return encode(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="has gone or changed"):
        patch.setattr(sources.StoredFeatures, "_encode", vanishing)
        comex_fast.train(config)
    (root / "away").rename(root / away)
    comex_fast.train(config)
    assert list(labels_of(root / "run").values()) == list(labels_of(album / "run").values())


@pytest.mark.parametrize("lost", ["pile.safetensors", "model.safetensors", "pile.safetensors added.safetensors"])
def test_added_photos_outlast_a_lost_file_or_are_named(lost, own_album, dinov2):
    run = own_album / "run"
    comex_fast.refine(run, add=more_photos(own_album / "later", 9000, yellow=5))
    before = labels_of(run)
    for name in lost.split():
        (run / name).unlink()
    if " " in lost:
        with pytest.raises(InputError, match="5 added photos"):
            comex_fast.evaluate(run)
    else:
        comex_fast.train(album_config(own_album, dinov2, run))
    assert labels_of(run) == before


@pytest.mark.parametrize("delimiter", ",;\t")
def test_no_cell_is_a_formula_at_any_delimiter(delimiter, run, tmp_path):
    (tmp_path / "later").mkdir()
    scene("large", 9000).save(tmp_path / "later/x;=1+1;\t=2,=3.jpg")
    (tmp_path / "later/y;=1+1;.jpg").write_text("no")
    comex_fast.refine(run, add=tmp_path / "later")
    comex_fast.open_review(run).move(photos_of(run, "later"), "a;=b")
    comex_fast.refine(run)
    assert command("predict", run, tmp_path / "later", "--out", run / "labels.csv") == 0
    for table in run.glob("*.csv"):
        with table.open(newline="", encoding="utf-8") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))], table


def test_a_run_loads_the_revision_of_the_encoder_that_it_was_made_with(album, dinov2, tmp_path, monkeypatch):
    hub, repository = pytest.importorskip("huggingface_hub.constants"), tmp_path / "hub/models--someone--tiny"
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)

    def publish(commit, mean):
        snapshot = shutil.copytree(dinov2, repository / "snapshots" / commit)
        processor = json.loads((snapshot / "preprocessor_config.json").read_text())
        (snapshot / "preprocessor_config.json").write_text(json.dumps(processor | {"image_mean": [mean] * 3}))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    publish("a" * 40, 0.25)
    comex_fast.train(album_config(album, "someone/tiny", tmp_path / "run"))
    publish("b" * 40, 0.75)
    assert json.loads((tmp_path / "run/config.json").read_text())["settings"]["encoder_revision"] == "a" * 40
    assert comex_fast.load(tmp_path / "run").model.encoder.preprocessing.mean == (0.25,) * 3
