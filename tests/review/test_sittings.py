"""Random sittings of a user, checked against a plain model of what the review promises.

COMEX_SITTINGS sets their number.
"""

import html
import os
import re
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import comex_fast
from comex_fast import InputError
from comex_fast.inference.naming import DISCARD, NAMES_COLUMNS
from comex_fast.io.csv_editing import edit_table
from comex_fast.io.csv_input import LABEL_COLUMN, PATH_COLUMN, read_table
from comex_fast.jobs.adding import locate
from comex_fast.review import views
from helpers import contents_in, more_photos

NAMES = st.sampled_from(["heron", "egret", "007", "=x", "red", "green"])
PICKS = st.integers(0, 99)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A small finished run, in a place that each sitting fills anew."""
    root = tmp_path_factory.mktemp("sittings") / "now"
    more_photos(root / "known", 0, red=5, green=5)
    more_photos(root / "pile", 100, red=3, yellow=8, cyan=8, magenta=6)
    more_photos(root / "later0", 200, yellow=2, blue=8)
    more_photos(root / "later1", 300, green=2, cyan=1)
    folders = {"labelled": root / "known", "unlabelled": root / "pile", "out": root / "run"}
    plain = {"encoder": "convnet", "image_size": 4, "num_novel_classes": 3, "device": "cpu", "precision": "fp32"}
    comex_fast.train(comex_fast.preset(**folders, **plain, report=False))
    (root / "run/report.html").touch()  # So that `refine` renews it.
    return shutil.copytree(root, root.with_name("start"))


def by_name(labels):
    """Every photo here has a file name of its own, and keeps it when its folder moves."""
    assert len({Path(path).name for path in labels}) == len(labels)
    return {Path(path).name: label for path, label in labels.items()}


class Sitting(RuleBasedStateMachine):
    def __init__(self, start):
        super().__init__()
        self.root = start.with_name("now")
        shutil.rmtree(self.root)
        shutil.copytree(start, self.root)
        self.run, self.review = self.root / "run", comex_fast.open_review(self.root / "run")
        self.labels = by_name(self.review.labels())
        self.said, self.history, self.copies = {}, [], {}
        self.contents = contents_in(self.root / "pile")
        self.folders, self.waiting = [self.root / "pile"], [self.root / "later1", self.root / "later0"]

    def path(self, pick):
        paths = list(self.review.labels())
        return paths[pick * 7 % len(paths)]

    def label(self, pick):
        labels = sorted(set(self.labels.values()))
        return labels[pick % len(labels)]

    def entries(self):
        return len(self.review.journal._query("SELECT 1 FROM entries"))

    def act(self, action, given=None):
        """Returns the labels from before. A refused action must change nothing, which the invariant checks."""
        before, said, entries = self.labels, dict(self.said), self.entries()
        with suppress(InputError):
            action()
            self.labels = by_name(self.review.labels())
            self.said |= given or {}
        if self.entries() > entries:
            self.history.append((before, said))
        return before

    def names(self):
        return [tuple(cells) for _, cells in read_table(self.run / "names.csv", *NAMES_COLUMNS)]

    def type_into(self, file, columns, key, text):
        self.review.restore()
        edit_table(self.run / file, *columns, {key: text}, str)
        assert not self.review.removed()

    def follow(self, old, new):
        self.said = {name: new if label == old else label for name, label in self.said.items()}

    def allow_naming_of(self, path, before, label):
        """A label on a photo of an unnamed cluster may be that cluster's name, and then all its photos have it."""
        cluster = before[Path(path).name]
        if re.fullmatch(r"novel-\d+|.* \(\d+\)", cluster) and cluster not in self.labels.values():
            self.follow(cluster, label)

    @rule(pick=PICKS, name=NAMES | st.just(DISCARD))
    def name_a_class(self, pick, name):
        self.rename(self.label(pick), name)

    @rule(pick=PICKS, other=PICKS)
    def merge(self, pick, other):
        self.rename(self.label(pick), self.label(other))

    @rule(pick=PICKS, other=PICKS)
    def merge_and_split(self, pick, other):
        (label, into), before, said = map(self.label, (pick, other)), self.labels, self.said
        if label not in ("", DISCARD, "red", "green", into) and into not in ("", DISCARD):
            self.rename(label, into)
            self.act(lambda: self.review.split(into))
            assert self.labels == before
            self.said = said

    def rename(self, label, name):
        before = self.act(lambda: self.review.rename(label, name))
        if label not in ("", DISCARD, "red", "green") and name:
            assert self.labels == {photo: name if own == label else own for photo, own in before.items()}
            self.follow(label, name)

    @rule(pick=PICKS)
    def split(self, pick):
        label = self.label(pick)
        before = self.act(lambda: self.review.split(label))
        changes = {(before[photo], own) for photo, own in self.labels.items() if own != before[photo]}
        assert len(changes) <= 1 and all(old == label and new not in before.values() for old, new in changes)
        self.said = {photo: self.labels[photo] for photo in self.said}  # A merged class takes its answers back.

    @rule(picks=st.lists(PICKS, min_size=1, max_size=6), to=NAMES | PICKS | st.just(DISCARD))
    def move(self, picks, to):
        paths, label = list(map(self.path, picks)), to if isinstance(to, str) else self.label(to)
        before = self.act(lambda: self.review.move(paths, label), by_name(dict.fromkeys(paths, label)))
        assert all(own in (before[photo], label) for photo, own in self.labels.items())
        gone = {photo for photo, own in self.labels.items() if own == DISCARD != before[photo]}
        assert gone <= {Path(path).name for path in paths}

    @rule(name=NAMES, is_same=st.booleans())
    def answer(self, name, is_same):
        for question in self.review.questions(1):
            reply, label = (name, name) if question.kind == "what" else (is_same, question.labels[is_same])
            before = self.act(
                lambda asked=question, reply=reply: self.review.answer(asked, reply),
                by_name({question.paths[0]: label}) if label else {},
            )
            self.allow_naming_of(question.paths[0], before, label)

    @precondition(lambda self: self.history)
    @rule()
    def undo(self):
        self.review.undo()
        (earlier, self.said), self.labels = self.history.pop(), by_name(self.review.labels())
        assert {photo: self.labels[photo] for photo in earlier} == earlier

    @precondition(lambda self: self.history)
    @rule()
    def undo_and_redo(self):
        self.review.undo()
        self.review.redo()

    @rule()
    def restart(self):
        self.review = comex_fast.open_review(self.run)

    @rule(pick=PICKS, name=NAMES)
    def type_a_correction(self, pick, name):
        self.review.sorting()
        self.copies.pop("corrections.csv", None)
        path, columns = self.path(pick), (PATH_COLUMN, LABEL_COLUMN)
        before = self.act(lambda: self.type_into("corrections.csv", columns, path, name), by_name({path: name}))
        self.allow_naming_of(path, before, name)

    @rule(pick=PICKS, name=NAMES)
    def type_a_name(self, pick, name):
        self.copies.pop("names.csv", None)
        rows = self.names()
        cluster, old = rows[pick % len(rows)]
        # One of several merged clusters would part from the others, and this model knows only labels.
        if (old or cluster) in ("red", "green", DISCARD) or any(
            own != cluster and (other or own) == (old or cluster) for own, other in rows
        ):
            return
        before = self.act(lambda: self.type_into("names.csv", NAMES_COLUMNS, cluster, name))
        assert self.labels == {photo: name if own == (old or cluster) else own for photo, own in before.items()}
        self.follow(old or cluster, name)

    @rule()
    def open_the_files_in_a_spreadsheet(self):
        self.copies = {file.name: file.read_bytes() for file in (self.run / "names.csv", *self.run.glob("corr*.csv"))}

    @precondition(lambda self: self.copies)
    @rule()
    def save_the_old_copies(self):
        for name, content in self.copies.items():
            (self.run / name).write_bytes(content)
        self.copies = {}

    @rule()
    def refine(self):
        comex_fast.refine(self.run)
        self.check_results()

    @precondition(lambda self: self.waiting)
    @rule()
    def add(self):
        self.folders.append(self.waiting.pop())
        self.contents |= contents_in(self.folders[-1])
        comex_fast.refine(self.run, add=self.folders[-1])
        before, self.labels = self.labels, by_name(self.review.labels())
        assert self.labels.keys() == before.keys() | {file.name for file in self.folders[-1].glob("*/*")}
        assert all(self.labels[photo] == own or not own for photo, own in before.items())
        self.check_results()

    @precondition(lambda self: self.folders)
    @rule(pick=PICKS, is_found=st.booleans())
    def move_a_folder(self, pick, is_found):
        folder = self.folders[pick := pick % len(self.folders)]
        self.folders[pick] = folder.rename(folder.with_name(f"{folder.name}+"))
        if is_found:
            comex_fast.refine(self.run, add=self.folders[pick])

    @rule()
    def report(self):
        comex_fast.evaluate(self.run, report=True)
        self.check_results()

    @rule(place=st.sampled_from(["sorted", "."]))
    def keep_only_the_sorted_copies(self, place):
        self.sort(link=False)
        for folder in self.folders[:]:
            if contents_in(folder) <= contents_in(self.root / "sorted"):
                shutil.rmtree(folder)
                self.folders.remove(folder)
        with suppress(InputError):
            locate(self.run, self.root / place)

    @rule(link=st.booleans())
    def sort(self, link):
        present = {Path(path).name for path in self.review.labels() if Path(path).exists()}
        if present:
            comex_fast.sort(self.run, self.root / "sorted", link)
        files = [(file.name, file.parent.name) for file in self.root.glob("sorted/*/*") if file.name in present]
        wanted = [(photo, self.labels[photo] or "(no class)") for photo in present if self.labels[photo] != DISCARD]
        # A discarded photo's file stays if it has become that photo's own.
        own = {Path(path).name for path in self.review.labels() if "sorted" in Path(path).parts}
        assert sorted(file for file in files if self.labels[file[0]] != DISCARD or file[0] not in own) == sorted(wanted)

    def check_results(self):
        kept = {photo: label for photo, label in self.labels.items() if label != DISCARD}
        rows = read_table(self.run / "assignments.csv", PATH_COLUMN, LABEL_COLUMN)
        assert by_name(dict(cells for _, cells in rows)) == kept and len(rows) == len(kept)
        galleries = re.findall(r"<h3>.*?<bdi[^>]*>(.*?)</bdi>.*?(\d+) image", (self.run / "report.html").read_text())
        assert {html.unescape(label): int(size) for label, size in galleries} == Counter(filter(None, kept.values()))
        page = views.overview(self.review, 0)
        assert {own["label"]: own["size"] for own in page["classes"] if own["size"]} == Counter(self.labels.values())
        assert page["unapplied"] == 0

    @invariant()
    def no_photo_is_lost(self):
        assert self.contents <= contents_in(self.root, without=self.run)

    @invariant()
    def only_an_action_changes_a_label_and_the_user_s_word_stands(self):
        assert by_name(self.review.labels()) == self.labels
        assert {photo: self.labels[photo] for photo in self.said} == self.said
        assert bool(self.review.undoable()) == bool(self.history)


def test_no_sitting_loses_or_bends_what_the_user_said(start, monkeypatch):
    monkeypatch.setattr("comex_fast.report.page._maps", lambda *_: {})  # They take seconds.
    count = int(os.environ.get("COMEX_SITTINGS", "25"))
    quick = {"deadline": None, "database": None, "derandomize": True, "suppress_health_check": list(HealthCheck)}
    quick["phases"] = [Phase.generate]  # Ten steps are short enough to read, and shrinking them takes minutes.
    run_state_machine_as_test(
        lambda: Sitting(start), settings=settings(max_examples=count, stateful_step_count=10, **quick)
    )
