"""`refine`, from the two CSV files to the run's results."""

import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

import comex_fast
from comex_fast import InputError
from comex_fast.cli import main
from helpers import KNOWN, album_config, correct, labels_of, photo, photos_of, read_rows, tiny


def names_of(run):
    return {row["cluster"]: row["name"] for row in read_rows(run / "names.csv")}


def changes(before, run):
    return {path: label for path, label in labels_of(run).items() if before.get(path) != label}


def test_without_answers_nothing_changes_and_nothing_is_encoded(run, encoded):
    before = labels_of(run)
    assert comex_fast.refine(run)["unlabelled"]["all"] == 100
    assert labels_of(run) == before and not encoded


def test_a_new_name_on_one_photo_names_its_cluster_everywhere(run):
    before, medium = labels_of(run), photos_of(run, "medium")
    correct(run, (medium[3], "=heron"))
    assert main(["refine", str(run)]) == 0
    assert changes(before, run) == dict.fromkeys(medium, "'=heron")
    assert names_of(run) == {"novel-0": "", "novel-1": "'=heron", "novel-2": ""}
    assert {answer.label for answer in comex_fast.load(run).predict(medium)} == {"=heron"}


@pytest.mark.parametrize("source", ["small", "large", "café"])
def test_a_photo_moved_to_another_class_goes_alone(run, source):
    before, moved = labels_of(run), photos_of(run, source)[0]
    correct(run, (moved, KNOWN[0]))
    comex_fast.refine(run)
    assert changes(before, run) == {moved: KNOWN[0]}
    refined = labels_of(run)
    comex_fast.evaluate(run, report=True)
    assert labels_of(run) == refined


@pytest.mark.parametrize("first_name_in", ["corrections.csv", "names.csv"])
def test_two_names_split_a_mixed_cluster_and_numbers_stay(mixed, first_name_in):
    run, before, medium, small = mixed, labels_of(mixed), photos_of(mixed, "medium"), photos_of(mixed, "small")
    if first_name_in == "names.csv":
        (run / "names.csv").write_text("cluster,name\nnovel-1,heron\n")
    # Against a name with no example of its own, a correction takes only the photos that it reaches, so two are given.
    second = (medium[0], "heron") if first_name_in == "corrections.csv" else (small[7], "egret")
    correct(run, (small[0], "egret"), second)
    metrics = comex_fast.refine(run)
    assert changes(before, run) == dict.fromkeys(medium, "heron") | dict.fromkeys(small, "egret")
    assert metrics["novel_classes"] == 3 and metrics["unlabelled"]["all"] == 100
    assert (names := names_of(run)) == {"novel-0": "", "novel-1": "heron", "novel-2": "", "novel-3": "egret"}
    assert comex_fast.load(run).predict(small[-1])[0].label == "egret"

    refined = labels_of(run)
    (run / "names.csv").write_text("cluster,name\nnovel-1,heron\n")  # A spreadsheet that was open all along.
    comex_fast.refine(run)
    assert labels_of(run) == refined and names_of(run) == names
    assert comex_fast.evaluate(run)["novel_classes"] == 3 and labels_of(run) == refined


def test_corrections_follow_a_class_that_is_renamed(run):
    medium = photos_of(run, "medium")
    correct(run, (medium[0], "heron"))
    comex_fast.refine(run)
    (run / "names.csv").write_text("cluster,name\nnovel-1,grey heron\n")
    comex_fast.refine(run)
    assert {labels_of(run)[path] for path in medium} == {"grey heron"}
    assert read_rows(run / "corrections.csv") == [{"path": medium[0], "label": "grey heron"}]


def test_a_discarded_photo_is_out_until_its_line_goes(run):
    before, gone = labels_of(run), photos_of(run, "small")[0]
    correct(run, (gone, "(Discard)"))
    comex_fast.refine(run)
    comex_fast.evaluate(run, report=True)
    assert labels_of(run) == {path: label for path, label in before.items() if path != gone}
    correct(run)
    comex_fast.refine(run)
    assert labels_of(run) == before
    comex_fast.open_review(run).undo()
    assert read_rows(run / "corrections.csv") == [{"path": gone, "label": "(discard)"}]


def test_a_whole_cluster_is_discarded_by_its_name(run):
    (run / "names.csv").write_text("cluster,name\nnovel-2,(discard)\n")
    assert comex_fast.refine(run)["novel_classes"] == 2 and not photos_of(run, "small")


def test_a_deleted_photo_s_correction_stops_nothing(album, dinov2, tmp_path):
    shutil.copytree(album / "pile", tmp_path / "pile")
    run = tmp_path / "run"
    comex_fast.train(album_config(album, dinov2, run, unlabelled=tmp_path / "pile"))
    gone = photos_of(run, "small")[0]
    correct(run, (gone, "(discard)"))
    comex_fast.refine(run)
    Path(gone).unlink()
    comex_fast.evaluate(run)
    comex_fast.refine(run)
    assert len(photos_of(run, "small")) == 14


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("/nowhere/x.jpg,heron", "line 3: /nowhere/x.jpg is none of the photos"),
        ("{path},Café", "line 3: 'Café' and 'café' differ only"),
        ("{path},novel-9", "line 3: there is no cluster novel-9"),
        ("{path},a,b", "line 3 has more cells"),
    ],
)
def test_a_wrong_line_is_named_and_changes_nothing(run, capsys, row, words):
    path = '"' + photos_of(run, "small")[0].replace('"', '""') + '"'
    (run / "corrections.csv").write_text(f"path,label\n{path},heron\n{row.format(path=path)}\n", encoding="utf-8")
    before = {file: file.read_bytes() for file in run.glob("[!.]*")}
    assert main(["refine", str(run)]) == 2 and words in capsys.readouterr().err
    assert {file: file.read_bytes() for file in run.glob("[!.]*")} == before


def test_a_spreadsheet_s_file_keeps_its_form_and_notes(run):
    first, second, third = (path.replace('"', '""') for path in photos_of(run, "small")[:3])
    relative = os.path.relpath(second, run)
    text = f'\ufeffMy notes\r\nLabel;Note;Path\r\nheron;"two\r\nlines";"{first}"\r\n;;\r\nheron;;"{relative}"\r\n'
    (run / "corrections.csv").write_bytes(text.encode())
    review = comex_fast.open_review(run)
    review.move([second.replace('""', '"'), third.replace('""', '"')], "a;b")
    after = text.replace(f'heron;;"{relative}"', f'"a;b";;"{relative}"') + f'"a;b";;"{third}"\r\n'
    assert re.sub(rb";version \w{8}", b"", (run / "corrections.csv").read_bytes(), count=1) == after.encode()


def test_added_photos_join_old_classes_or_form_new_ones(run, tmp_path, encoded):
    before, new = labels_of(run), tmp_path / "new"
    for seed, (name, colour) in enumerate([("more", "yellow")] * 6 + [("dark", "black")] * 20):
        (new / name).mkdir(parents=True, exist_ok=True)
        Image.blend(Image.new("RGB", (24, 24), colour), photo(8000 + seed, (24, 24)), 0.25).save(
            new / f"{name}/{seed}.png"
        )
    (new / "broken.jpg").write_bytes(b"no")
    assert main(["refine", str(run), "--add", str(new), str(new / "dark"), next(iter(before))]) == 0
    assert sorted(encoded) == sorted(map(str, new.glob("*/*.png")))
    found = Counter((Path(path).parent.name, label) for path, label in changes(before, run).items())
    assert found == {("more", "novel-0"): 6, ("dark", "novel-3"): 20}
    assert comex_fast.load(run).predict(Image.new("RGB", (9, 9), (30, 30, 30)))[0].label == "novel-3"

    after = labels_of(run)
    comex_fast.refine(run, add=new)
    comex_fast.evaluate(run, report=True)
    assert labels_of(run) == after and len(encoded) == 26 and "images changed" not in (run / "report.html").read_text()


def test_a_run_without_stored_features_gets_them(run):
    (run / "pile.safetensors").unlink()
    correct(run, (photos_of(run, "small")[0], "heron"))
    comex_fast.refine(run)
    assert Counter(labels_of(run).values())["heron"] == 15
    assert json.loads((run / "metrics.json").read_text())["novel_classes"] == 3


def test_a_benchmark_s_run_and_missing_photos_are_refused(run, tmp_path):
    comex_fast.train(tiny(tmp_path / "digits"))
    with pytest.raises(InputError, match="a benchmark's run"):
        comex_fast.refine(tmp_path / "digits")
    with pytest.raises(InputError, match="there is no file or folder"):
        comex_fast.refine(run, add=tmp_path / "none")


def test_questions_from_python_name_the_clusters_largest_first(run):
    review = comex_fast.open_review(run)
    asked = [question for question in comex_fast.questions(run) if question.kind == "what"][:3]
    assert [(question.labels, question.photos) for question in asked] == [
        (("novel-0",), 70),
        (("novel-1",), 30),
        (("novel-2",), 15),
    ]
    doubts = [review.in_doubt()]
    for question in asked:
        review.answer(question, Path(question.paths[0]).parent.name)
        doubts.append(review.in_doubt())
    assert doubts == sorted(set(doubts), reverse=True)
    comex_fast.refine(run)
    assert labels_of(run) == review.labels() == {path: Path(path).parent.name for path in labels_of(run)}
