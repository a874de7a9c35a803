"""A run whose photos, folders or files have changed since it trained."""

import json
import shutil

import pytest

import comex_fast
from comex_fast import InputError
from comex_fast.cli import main
from comex_fast.evaluation.metrics_text import results_table
from comex_fast.evaluation.summary import Row, write_summary
from helpers import KNOWN, album_config, assert_same_weights, photo, read_rows, scene


@pytest.fixture
def root(album, tmp_path):
    return shutil.copytree(album, tmp_path / "album")


@pytest.fixture
def train(root, dinov2):
    return lambda: comex_fast.train(album_config(root, dinov2, root / "run", truth=root / "pile"))


def report(root):
    folders = {"labelled": root / "known", "unlabelled": root / "pile", "truth": root / "pile"}
    return comex_fast.evaluate(root / "run", **folders, device="cpu", precision="fp32", report=True)


def labels_of(root, folder):
    return {row["label"] for row in read_rows(root / "run/assignments.csv") if f"/{folder}/" in row["path"]}


@pytest.mark.parametrize("is_finished", [True, False])
def test_other_photos_under_the_same_names_are_noticed_and_named(is_finished, root, train):
    paths = sorted(root.glob("pile/*/*"), key=lambda path: path.name)
    for seed, path in enumerate(paths):
        photo(seed, (24, 24)).save(path)
    if is_finished:
        with pytest.raises(InputError, match="none of the unlabelled images is one of"):
            report(root)
    else:
        (root / "run/model.safetensors").unlink()
    with pytest.raises(InputError, match="131 changed") as refusal:
        train()
    assert paths[0].name in str(refusal.value)


def test_the_report_opens_after_a_photo_is_added(root, train, encoded, caplog):
    scene("small", 54321).save(root / "pile/small/new.png")
    assert report(root)["unlabelled"]["all"] == 100
    assert encoded == [str(root / "pile/small/new.png")]
    assert "1 added (new.png)" in caplog.text and "1 added (new.png)" in (root / "run/report.html").read_text()
    assert len(read_rows(root / "run/assignments.csv")) == 132 and labels_of(root, "small") == {"novel-2"}
    with pytest.raises(InputError, match=r"1 added \(new.png\)\. Choose another --out"):
        train()


def test_a_photo_that_was_trained_on_never_becomes_a_test(root):
    next((root / "known/café").iterdir()).unlink()
    assert 8 <= report(root)["images"]["base_test"] < 12


@pytest.mark.parametrize("name", ["cafe", "0 first"], ids=["in its place", "to another place"])
def test_a_renamed_class_has_one_name_everywhere(name, root, train):
    for folder in "known", "pile":
        (root / folder / "café").rename(root / folder / name)
    metrics = train()
    assert metrics["task_agnostic"]["base"] == metrics["unlabelled"]["all"] == 100
    classifier = comex_fast.load(root / "run")
    assert classifier.labels[:3] == [*KNOWN[:2], name]
    assert labels_of(root, name) == {classifier.predict(scene("café", 1))[0].label} == {name}


def test_a_renaming_that_would_undo_a_merge_and_a_new_class_are_refused(root, train):
    (root / "run/names.csv").write_text("cluster,name\nnovel-0,café\n", encoding="utf-8")
    (root / "known/café").rename(root / "known/cafe")
    with pytest.raises(InputError, match="merges a cluster into 'café', which is now called 'cafe'"):
        train()
    (root / "known/eel").mkdir()
    photo(0).save(root / "known/eel/a.png")
    with pytest.raises(InputError, match="eel is new"):
        train()


def test_an_edited_assignment_is_kept(root, caplog):
    assignments = root / "run/assignments.csv"
    (root / "run/names.csv").write_text("cluster,name\nnovel-0,heron\n")
    report(root)
    assert not list(root.glob("run/*edited*"))
    for number, label in enumerate(["owl", "wren"], 1):
        typed = assignments.read_bytes().replace(b"heron", label.encode(), 1)
        assignments.write_bytes(typed)
        report(root)
        assert (root / f"run/assignments-edited-{number}.csv").read_bytes() == typed
    assert "assignments-edited-2.csv" in caplog.text


def test_the_metrics_score_the_merge_that_the_user_gets(root):
    (root / "run/names.csv").write_text("cluster,name\nnovel-0,one\nnovel-1,one\n")
    metrics = report(root)
    assert metrics["unlabelled"]["new"] == metrics["task_aware"]["novel_train"] == pytest.approx(100 * 85 / 115)
    assert metrics["unlabelled_survey"]["new"] > 95


def test_each_figure_says_what_it_covers(album, tmp_path):
    metrics = json.loads((album / "run/metrics.json").read_text())
    table = results_table(metrics)
    assert all(words in table for words in ("all (131)", "old (16)", "new (115)", "base test (12)"))
    assert "all test" not in table

    metrics["unlabelled_kmeans"]["all"], metrics["kmeans"]["novel_train"] = 12.0, 34.0
    header, _, row = write_summary([Row("default", {0: metrics}, {})], tmp_path).table.splitlines()[:3]
    cells = {title.strip(): cell.strip() for title, cell in zip(header.split("|"), row.split("|"), strict=True)}
    assert (cells["k-means: all"], cells["k-means: novel train"]) == ("12.0", "34.0") and "all" not in cells


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_run_of_the_first_release_goes_on_without_the_files_that_it_could_not_read(is_finished, album, root, train):
    (root / "run/images.safetensors").unlink()
    for seed, name in enumerate(["known/café/a.jpe", "pile/large/b.jpe"]):
        photo(seed).save(root / name, "JPEG")
    if not is_finished:
        (root / "run/model.safetensors").unlink()
    for _ in range(2):
        assert train()["skipped_files"] == 2
    assert_same_weights(album / "run", root / "run")


def test_a_run_of_the_first_release_reports_after_a_photo_is_added(root, capsys):
    (root / "run/images.safetensors").unlink()
    scene("small", 54322).save(root / "pile/small/new.png")
    for _ in range(2):
        assert (
            main(["report", str(root / "run"), "--unlabelled", str(root / "pile"), "--truth", str(root / "pile")]) == 0
        )
        assert "1 added (new.png)" in capsys.readouterr().err
    assert labels_of(root, "small") == {"novel-2"}
