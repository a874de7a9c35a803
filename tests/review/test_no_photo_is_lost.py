"""A photo is its content, and no step of a review deletes the last file that holds it."""

import csv
import os
import random
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

import comex_fast
from comex_fast import InputError
from helpers import contents_in, labels_of, more_photos, photos_of
from page_driver import client_for


def locate(run, folder):
    """As the page's "Their folder now" does."""
    with client_for(run) as client:
        return client.post("api/locate", json={"folder": str(folder)}).status_code


@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize("place", ["sorted", "."])
def test_sorted_copies_that_have_become_the_originals_stay(own_album, tmp_path, place, link):
    run, out, photos = own_album / "run", tmp_path / "all/sorted", contents_in(own_album / "pile")
    comex_fast.sort(run, out)
    shutil.rmtree(own_album / "pile")
    assert locate(run, out.parent / place) == 200
    review = comex_fast.open_review(run)
    review.discard(list(review.labels())[:1])
    review.rename("novel-1", "egret")
    for _ in range(2):
        comex_fast.sort(run, out, link)
        assert contents_in(out) == photos and not any(file.is_symlink() for file in out.glob("*/*"))
    assert all(map(os.path.exists, review.labels())) and len(list(out.glob("egret/*"))) >= 29


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_sorting_discarding_moving_and_finding_loses_a_photo(own_album, tmp_path, seed):
    rng, run, root = random.Random(seed), own_album / "run", tmp_path / "photos"
    root.mkdir()
    shutil.move(own_album / "pile", root / "pile")
    locate(run, root)
    photos, review = contents_in(root), comex_fast.open_review(run)

    def delete_a_folder_that_has_copies(folder):
        if contents_in(root, without=folder) == photos:
            shutil.rmtree(folder)

    steps = [
        lambda _: comex_fast.sort(run, root / rng.choice("aab")),
        lambda _: comex_fast.sort(run, root / rng.choice("aab"), link=True),
        lambda _: review.discard(rng.sample(sorted(review.labels()), 3)),
        lambda _: review.move(rng.sample(sorted(review.labels()), 3), rng.choice(["heron", "café"])),
        lambda folder: folder.rename(folder.with_name(f"{folder.name}+")),
        lambda folder: (delete_a_folder_that_has_copies(folder), locate(run, root)),
        lambda folder: locate(run, folder),
    ]
    comex_fast.sort(run, root / "a")
    steps[5](root / "pile")  # From here on, the sorted copies are all that there is.
    for step in rng.choices(steps, [3, 3, 3, 2, 1, 1, 1], k=16):
        with suppress(InputError):
            step(rng.choice(sorted(root.iterdir())))
        assert contents_in(root) == photos


@pytest.fixture
def refilled(run, tmp_path):
    """An inbox that was added and corrected, and then archived and filled with other photos under the same names."""
    inbox = more_photos(tmp_path / "inbox", 9000, yellow=10) / "yellow"
    comex_fast.refine(run, add=inbox)
    review = comex_fast.open_review(run)
    review.move([inbox / "9000.png"], "café")
    review.discard([inbox / "9001.png"])
    shutil.move(inbox, tmp_path / "archive")
    (more_photos(tmp_path / "inbox", 9000, cyan=10) / "cyan").rename(inbox)
    return inbox


def added_labels(run):
    labels = comex_fast.open_review(run).labels().items()
    return {(Path(path).parent.name, Path(path).name): label for path, label in labels if "/pile/" not in path}


@pytest.mark.parametrize("order", ["inbox archive", "archive inbox"])
def test_other_photos_under_old_names_are_new_and_the_old_ones_stay(run, refilled, tmp_path, order):
    before, old_copy = added_labels(run), (run / "corrections.csv").read_bytes()
    for folder in order.split():
        comex_fast.refine(run, add=tmp_path / folder)
    expected = {("archive", name): label for (_, name), label in before.items()} | dict.fromkeys(before, "novel-2")
    assert added_labels(run) == expected
    (run / "corrections.csv").write_bytes(old_copy)
    assert added_labels(run) == expected


def test_a_replaced_photo_is_neither_shown_nor_sorted_as_the_old_one(run, refilled, tmp_path):
    with client_for(run) as client:
        old = client.get("api/gallery?label=&added=1&count=99").json["ids"]
        assert {client.get(f"photo/small/{own}").status_code for own in old} == {404}
        comex_fast.sort(run, tmp_path / "out")
        assert not contents_in(tmp_path / "out") & contents_in(refilled)
        comex_fast.refine(run, add=refilled)
        assert not set(old) & set(client.get("api/gallery?label=&added=1&count=99").json["ids"])


def test_a_photo_of_the_pile_stays_when_another_takes_its_path(own_album):
    run = own_album / "run"
    path, other = photos_of(run, "small")[0], more_photos(own_album / "more", 9000, yellow=1) / "yellow/9000.png"
    comex_fast.open_review(run).move([path], "café")
    shutil.copy(other, path)
    comex_fast.evaluate(run)
    assert labels_of(run)[path] == "novel-0" and Counter(labels_of(run).values())["café"] == 9


def saved(file, copy, **cells):
    """As a spreadsheet saves the `copy` that it opened, with these second cells."""
    rows = list(csv.reader(copy.decode().splitlines()))
    width = max(map(len, rows))
    with file.open("w", newline="", encoding="utf-8") as out:
        for key, text, *rest in rows:
            csv.writer(out).writerow(
                [key, cells.get(key.replace("-", ""), text), *rest, *[""] * (width - len(rest) - 2)]
            )


def names(review):
    return {label for label in review.labels().values() if label.isalpha() and label != "café"}


def test_an_old_copy_with_one_of_two_newer_names_erases_neither(run):
    review, old = comex_fast.open_review(run), (run / "names.csv").read_bytes()
    review.rename("novel-0", "heron")
    review.rename("novel-1", "egret")
    saved(run / "names.csv", old, novel1="egret")
    assert names(review) == {"heron", "egret"} and len(review.removed()) == 1


def test_two_old_copies_that_are_saved_in_turn_both_count(run):
    review, old = comex_fast.open_review(run), (run / "names.csv").read_bytes()
    for cells in {"novel0": "heron"}, {"novel1": "egret"}:
        saved(run / "names.csv", old, **cells)
        review.sorting()
    assert names(review) == {"heron", "egret"}


def test_a_copy_that_is_saved_again_does_not_bring_back_what_it_saved_before(run):
    review, old = comex_fast.open_review(run), (run / "names.csv").read_bytes()
    saved(run / "names.csv", old, novel0="heron")
    review.rename("heron", "crane")
    saved(run / "names.csv", old, novel0="heron", novel1="egret")
    assert names(review) == {"crane", "egret"}


def test_a_name_that_is_blanked_in_the_present_file_is_taken_back(run):
    review = comex_fast.open_review(run)
    review.rename("novel-0", "heron")
    saved(run / "names.csv", (run / "names.csv").read_bytes(), novel0="")
    assert not names(review) and not review.removed()
