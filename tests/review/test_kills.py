"""A process that dies before any one of its writes leaves the state from before its action, or from after it."""

import os
import shutil
from contextlib import contextmanager
from itertools import count

import pytest

import comex_fast
from comex_fast.runs.journal import Journal
from helpers import correct, labels_of, more_photos, photos_of


class Killed(BaseException):
    """No handler of the product's takes it."""


@contextmanager
def dying_at(number):
    """Every lasting write is a rename or a transaction. From this one on, none takes place."""
    writes = count()

    def guarded(write):
        def unless_dead(*arguments):
            if next(writes) >= number:
                raise Killed
            return write(*arguments)

        return unless_dead

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", guarded(os.replace))
        patch.setattr(Journal, "_transaction", guarded(Journal._transaction))
        yield


ACTIONS = {
    "move": lambda run: comex_fast.open_review(run).move(photos_of(run, "small")[:3], "wren"),
    "split": lambda run: comex_fast.open_review(run).split("heron"),
    "undo": lambda run: comex_fast.open_review(run).undo(),
    "refine": comex_fast.refine,
    "add": lambda run: comex_fast.refine(run, add=run.with_name("later")),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_the_state_is_that_of_before_or_after(name, run, tmp_path):
    (run / "report.html").unlink()
    more_photos(tmp_path / "later", 9000, yellow=2, black=12)
    comex_fast.open_review(run).rename("novel-0", "heron")
    before = comex_fast.open_review(run).labels()
    if name == "refine":  # It has an edit to enter, too.
        correct(run, (photos_of(run, "medium")[0], "egret"))
    ACTIONS[name](whole := shutil.copytree(run, tmp_path / "whole"))
    after = comex_fast.open_review(whole).labels()

    for number in count():
        own = shutil.copytree(run, tmp_path / str(number))
        try:
            with dying_at(number):
                ACTIONS[name](own)
        except Killed:
            labels = comex_fast.open_review(own).labels()
            assert labels in (before, after) and comex_fast.load(own).predict(next(iter(labels)))
            if name in ("refine", "add"):
                ACTIONS[name](own)
                assert labels_of(own) == after and not list(own.glob("*edited*"))
        else:
            break
    assert number > 1 and after != before
