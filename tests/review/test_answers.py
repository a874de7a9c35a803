"""Sequences of answers in which a name, a path or a file could come to mean something else."""

import errno
import shutil
import unicodedata
from collections import Counter
from pathlib import Path

import pytest

import comex_fast
from comex_fast.io.csv_output import write_csv
from comex_fast.jobs import sorted_folder
from helpers import command, correct, labels_of, more_photos, photos_of, read_rows


def sizes(review):
    return Counter(review.labels().values())


def files_in(folder):
    return Counter(file.parent.name for file in folder.glob("*/*"))


@pytest.mark.parametrize("job", ["report", "evaluate"])
def test_added_photos_stay_when_their_folder_moves(job, run, tmp_path, caplog):
    comex_fast.refine(run, add=more_photos(tmp_path / "later", 9000, yellow=5))
    before = labels_of(run)
    (tmp_path / "later").rename(tmp_path / "moved")
    assert command(job, run) == 0
    assert labels_of(run) == before and f"5 photos are no longer in {tmp_path / 'later/yellow'}" in caplog.text


@pytest.mark.parametrize("again", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_folder_is_added_once(again, run, tmp_path):
    comex_fast.refine(run, add=more_photos(tmp_path / "later", 9000, yellow=5))
    comex_fast.open_review(run).move([tmp_path / "later/yellow/9000.png"], "café")
    comex_fast.refine(run, add=again(tmp_path / "later", tmp_path / "other"))
    added = {Path(path): labels_of(run)[path] for path in photos_of(run, "yellow")}
    assert len(added) == 5 and all(path.exists() for path in added) and added[min(added)] == "café"


def test_an_old_copy_of_names_takes_no_name_back(run):
    review, old = comex_fast.open_review(run), (run / "names.csv").read_bytes()
    review.rename("novel-0", "heron")
    (run / "names.csv").write_bytes(old.replace(b"novel-1,", b"novel-1,egret"))
    comex_fast.refine(run)
    assert [Counter(labels_of(run).values())[name] for name in ("heron", "egret")] == [70, 30]


def test_a_copy_of_names_from_before_a_new_class_takes_no_name_back(run):
    review, old = comex_fast.open_review(run), (run / "names.csv").read_bytes()
    review.rename("novel-0", "heron")
    review.split("novel-1")
    before = review.labels()
    (run / "names.csv").write_bytes(old)
    assert review.labels() == before


def test_a_file_that_is_typed_back_to_an_earlier_state_is_no_old_copy(run):
    review, names = comex_fast.open_review(run), run / "names.csv"
    review.rename("novel-0", "heron")
    review.rename("heron", "egret")
    names.write_bytes(names.read_bytes().replace(b"egret", b"heron"))
    assert not review.removed() and sizes(review)["heron"] == 70


def test_a_name_that_is_used_again_is_a_new_class(run):
    review, small = comex_fast.open_review(run), photos_of(run, "small")
    review.rename("novel-0", "heron")
    comex_fast.refine(run)
    review.rename("heron", "egret")
    review.move(small, "heron")
    comex_fast.refine(run)
    assert (sizes(review)["egret"], sizes(review)["heron"]) == (70, 15) and labels_of(run) == review.labels()


def test_a_typo_is_fixed_in_its_own_class_alone(run):
    correct(run, (photos_of(run, "small")[0], "hreon"))
    comex_fast.refine(run)
    before, names = labels_of(run), run / "names.csv"
    names.write_bytes(names.read_bytes().replace(b"hreon", b"heron"))
    comex_fast.refine(run)
    assert labels_of(run) == {path: label.replace("hreon", "heron") for path, label in before.items()}
    assert "hreon" not in names.read_text() + (run / "corrections.csv").read_text()


def test_a_name_goes_with_the_correction_that_gave_it(run):
    before = labels_of(run)
    for lines in [(photos_of(run, "small")[0], "heron")], []:
        correct(run, *lines)
        comex_fast.refine(run)
    assert labels_of(run) == before


def test_a_name_stays_for_as_long_as_any_correction_gives_it(run):
    before, (first, second) = labels_of(run), photos_of(run, "small")[:2]
    correct(run, (first, "heron"))
    comex_fast.open_review(run).move([second], "heron")
    correct(run, (first, "egret"), (second, "heron"))
    labels = comex_fast.open_review(run).labels()
    assert (labels[first], labels[second]) == ("egret", "heron")
    correct(run)
    assert comex_fast.open_review(run).labels() == before


def test_undo_reaches_across_refine_and_a_restart(mixed):
    review = comex_fast.open_review(mixed)
    before = review.labels()
    review.move(photos_of(mixed, "small")[:2], "wren")
    review.split("novel-0")
    comex_fast.refine(mixed)
    for _ in range(2):
        comex_fast.open_review(mixed).undo()
    comex_fast.refine(mixed)
    assert labels_of(mixed) == before


def test_a_half_of_a_split_class_merges_whole(run):
    review = comex_fast.open_review(run)
    review.split("novel-0")
    half = sizes(review)["novel-3"]
    review.rename("novel-3", "café")
    assert half > 5 and (sizes(review)["café"], sizes(review)["novel-0"]) == (8 + half, 70 - half)


@pytest.mark.parametrize("by_file", [False, True])
def test_photos_moved_out_of_a_cluster_take_only_their_like(mixed, by_file):
    review, wrong = comex_fast.open_review(mixed), photos_of(mixed, "small")[:11]
    correct(mixed, *((path, "wren") for path in wrong)) if by_file else review.move(wrong, "wren")
    assert (sizes(review)["wren"], sizes(review)["novel-1"]) == (15, 30)


def test_an_emptied_class_is_gone(run):
    comex_fast.open_review(run).move(photos_of(run, "small"), "café")
    assert comex_fast.refine(run)["novel_classes"] == 2 and "novel-2" not in comex_fast.load(run).labels


def test_refine_renews_the_report_which_claims_no_confidence(run):
    comex_fast.open_review(run).rename("novel-0", "heron")
    comex_fast.refine(run)
    page = (run / "report.html").read_text()
    assert "heron" in page and "novel-0" not in page and "onfidence" not in page


def test_sort_takes_answers_that_are_not_refined_and_moves_its_own_copies(run, tmp_path):
    out, review = tmp_path / "out", comex_fast.open_review(run)
    comex_fast.sort(run, out)
    (out / "novel-0/mine.txt").write_text("mine")
    (edited := min((out / "novel-1").iterdir())).write_text("edited")
    review.rename("novel-0", "heron")
    review.rename("novel-1", "egret")
    comex_fast.sort(run, out)
    kept = {"novel-2": 15, "café": 8, "_b_ant & co": 8}
    assert files_in(out) == kept | {"heron": 70, "egret": 30, "novel-0": 1, "novel-1": 1}
    assert edited.read_text() == "edited"


def test_copies_take_the_place_of_links(run, tmp_path):
    for link in True, False:
        comex_fast.sort(run, tmp_path / "out", link)
    assert [file.is_symlink() for file in tmp_path.glob("out/*/*")] == [False] * 131


def test_sort_copies_to_a_share_without_modes(run, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr("os.chmod", refuse)
    assert sum(comex_fast.sort(run, tmp_path / "out").values()) == files_in(tmp_path / "out").total() == 131


def test_sorted_copies_do_not_join_the_pile(run, tmp_path):
    later = more_photos(tmp_path / "later", 9000, yellow=5)
    comex_fast.refine(run, add=later)
    before = labels_of(run)
    comex_fast.sort(run, later / "sorted")
    comex_fast.refine(run, add=later)
    assert labels_of(run) == before


def test_every_name_is_sorted_and_equal_names_take_linear_work(run, tmp_path, monkeypatch):
    names = ["x.jpg"] * 300 + [unicodedata.normalize(form, "é.jpg") for form in ("NFC", "NFD")] + ["a\rb.jpg"]
    paths = [tmp_path / f"cards/{min(number, 300)}" / name for number, name in enumerate(names)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(number))
    write_csv(run / "assignments.csv", ["path", "label"], ((str(path), "a") for path in paths))
    exists, looked_at = sorted_folder.os.path.lexists, []
    monkeypatch.setattr(sorted_folder.os.path, "lexists", lambda path: looked_at.append(path) or exists(path))
    comex_fast.sort(run, tmp_path / "out")
    assert sorted(int(file.read_text()) for file in tmp_path.glob("out/a/*")) == list(range(303))
    assert len(looked_at) < 2 * len(paths)


def test_a_lost_journal_comes_back_from_the_two_files(run):
    review = comex_fast.open_review(run)
    review.rename("novel-0", "heron")
    review.move(photos_of(run, "small")[:1], "café")
    before = review.labels()
    (run / "journal.sqlite").unlink()
    assert comex_fast.open_review(run).labels() == before and len(read_rows(run / "corrections.csv")) == 1
