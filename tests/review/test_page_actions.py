"""What each action changes and says, in a real browser. The clusters have been named by their questions."""

import re
import threading
from pathlib import Path

import pytest

import comex_fast
from comex_fast import InputError
from comex_fast.review import views
from comex_fast.review.reviewing import Review
from helpers import KNOWN, album_config, correct, more_photos, photos_of
from page_driver import by_mouse, serving

NAMED = {"large": 70, "medium": 30, "small": 15, KNOWN[0]: 8, "café": 8, "=bee": 0}


def name_by_questions(run):
    review = comex_fast.open_review(run)
    while asked := [own for own in review.questions() if own.names_cluster and own.kind == "what"]:
        review.answer(asked[0], Path(asked[0].paths[0]).parent.name)
    return review


@pytest.fixture
def named(run):
    name_by_questions(run)
    return run


def open_class(tab, label):
    tab.click(f"#classes button:has-text('{label}')")


def discarded(run):
    return [path for path, label in comex_fast.open_review(run).labels().items() if label == "(discard)"]


def test_the_followers_of_a_move_are_shown_and_one_click_takes_them_back(opened, mixed):
    name_by_questions(mixed)
    with opened(mixed) as tab:
        tab.page.fill("#search", photos_of(mixed, "small")[0].rpartition("/")[2])
        tab.settle()
        tab.click(".photo")
        by_mouse(tab, "#move", "wren")
        followed = tab.page.locator("#followers img").evaluate_all("images => images.map((image) => image.alt)")
        assert followed and set(followed) < set(photos_of(mixed, "small"))
        assert tab.text("#account") == f"{len(followed) + 1} photos went from medium to wren."
        tab.click("#take-back")
        assert (tab.sizes()["wren"], tab.sizes()["medium"]) == (1, 44) and not tab.page.is_visible("#take-back")


@pytest.mark.parametrize(("label", "into"), [("large", "medium"), ("small", "large"), ("medium", "café")])
def test_a_split_after_a_merge_gives_back_both_classes_with_their_answers(opened, named, label, into):
    before = comex_fast.open_review(named).labels(), (named / "corrections.csv").read_bytes()
    with opened(named) as tab:
        open_class(tab, label)
        by_mouse(tab, "#merge", into)
        assert tab.sizes()[into] == NAMED[label] + NAMED[into]
        tab.press("s")
        assert tab.sizes() == NAMED
    assert (comex_fast.open_review(named).labels(), (named / "corrections.csv").read_bytes()) == before


@pytest.mark.parametrize("is_named", [False, True])
def test_the_half_of_a_split_is_unnamed_and_one_answer_names_it(opened, mixed, is_named):
    review = name_by_questions(mixed) if is_named else comex_fast.open_review(mixed)
    with opened(mixed) as tab:
        open_class(tab, "medium" if is_named else "novel-1")
        tab.press("s")
        while "settle 15 photos" not in tab.text("#why") or not tab.page.is_visible("#what"):
            tab.press("k")
        tab.press("q")
        tab.type("wren")
    assert [path for path, label in review.labels().items() if label == "wren"] == photos_of(mixed, "small")


def test_an_action_clears_the_selection(opened, named, tmp_path):
    comex_fast.refine(named, add=more_photos(tmp_path / "later", 9000, yellow=4))
    with opened(named) as tab:
        tab.click("#only-added")
        for place in 1, 2:
            tab.click(f".photo:nth-child({place})")
        by_mouse(tab, "#move", "café")
        tab.click(".photo:nth-child(3)")
        tab.press("d")
        assert discarded(named) == tab.shown()[2:3]


def test_a_key_acts_at_once_on_what_was_selected(opened, named):
    with opened(named) as tab:
        keyboard, first = tab.page.keyboard, tab.shown()[0]
        tab.press("ArrowRight", "Alt+d")
        assert not discarded(named)
        for key in "d", "ArrowRight", "Escape":
            keyboard.press(key)
        tab.settle()
        assert discarded(named) == [first] and tab.text("#account") == "1 photo of large was discarded."
        tab.press("d")
        keyboard.type("uu")
        tab.settle()
        assert tab.sizes() == NAMED and tab.text("#account").startswith("Undone: 1 photo")
        tab.press("z")
        assert discarded(named) == [first]
        keyboard.type("qsandpiper")
        assert tab.page.input_value("#reply") == "sandpiper"


def test_redo_ends_with_the_next_action(named):
    review = comex_fast.open_review(named)
    review.rename("large", "heron")
    review.undo()
    review.rename("small", "wren")
    review.undo()
    review.redo()
    assert {"large", "wren"} < set(review.labels().values()) and review.redoable() is None


def test_a_key_while_an_answer_is_saved_leaves_the_next_question_open(opened, run, monkeypatch):
    release, answer = threading.Event(), Review.answer
    monkeypatch.setattr(Review, "answer", lambda *given: release.wait(30) and answer(*given))
    with opened(run) as tab:
        tab.page.keyboard.type("qheron\ne")
        release.set()
        tab.settle()
        tab.type("gret")
        assert (tab.sizes()["heron"], tab.sizes()["egret"]) == (70, 30)


@pytest.mark.parametrize(
    ("button", "typed", "words"), [("#merge", "medum", "rename large"), ("#rename", "Medium", "merge large")]
)
def test_a_name_that_would_surprise_says_first_what_it_will_do(opened, named, button, typed, words):
    with opened(named) as tab:
        by_mouse(tab, button, typed)
        assert f"this will {words}" in tab.page.wait_for_selector("#surprise").inner_text() and tab.sizes() == NAMED
        tab.press("Enter")
        assert "large" not in tab.sizes()


def test_no_button_moves_when_photos_are_selected_or_discarded(opened, named):
    with opened(named) as tab:
        tab.page.set_viewport_size({"width": 1280, "height": 800})

        def places():
            return [button.bounding_box() for button in tab.page.locator(".tools button, .photo:first-child").all()]

        before = places()
        tab.click(".photo")
        assert places() == before
        tab.press("a")
        assert places() == before


def test_an_enlarged_photo_keeps_the_selection_and_never_shows_the_last_one(opened, named):
    with opened(named) as tab:
        tab.click(".photo")
        tab.click(".photo:nth-child(5)", modifiers=["Shift"])
        tab.page.dblclick(".photo:nth-child(6)")
        tab.page.evaluate("document.getElementById('large-photo').decode()")
        tab.press("Escape")
        assert tab.text("#selected") == "5 photos selected"
        tab.page.route("**/photo/large/*", lambda route: None)
        tab.page.dblclick(".photo:nth-child(7)")
        assert tab.page.evaluate("document.getElementById('large-photo').naturalWidth") == 0


def test_skipped_questions_are_not_called_settled(opened, named, monkeypatch):
    questions = views.next_questions
    monkeypatch.setattr(views, "next_questions", lambda sorting, count: questions(sorting, min(count, 2)))
    with opened(named) as tab:
        tab.press("k", "k")
        assert tab.text("#asked") == "You have skipped the 2 questions still open."
        tab.click("#unskip")
        assert tab.text("#asked") == "What is this?"


def test_a_tab_from_before_a_restart_says_what_to_do(opened, named):
    with opened(named) as tab, serving(named) as address:
        stale = re.sub(r":\d+", re.search(r":\d+", address)[0], tab.address, count=1)
        tab.page.route("**/api/*", lambda route: route.fulfill(response=route.fetch(url=f"{stale}api/undo")))
        tab.click("#undo")
        assert "Open the address that `comex-fast review` printed last" in tab.text("#error")


def test_sort_refuses_what_refine_refuses(named, tmp_path):
    correct(named, ("/nowhere.jpg", "heron"))
    for job in comex_fast.refine, lambda run: comex_fast.sort(run, tmp_path / "out"):
        with pytest.raises(InputError, match=r"nowhere\.jpg is none of the photos"):
            job(named)
    assert not (tmp_path / "out").exists()


def test_the_report_leads_with_what_is_measured_and_where_to_look(browser, album, dinov2, tmp_path):
    comex_fast.train(album_config(album, dinov2, tmp_path, num_novel_classes=4, report=True))
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    trust, shares = page.inner_text("#trust"), page.locator("#sizes td:nth-child(5)").all_inner_texts()
    assert page.locator("h2").first.inner_text() == "How far to trust this"
    assert trust.index("Not measured") < trust.index("12 of your labelled photos") < trust.index("Look first at")
    # One class has been cut in two, and only those two are in doubt.
    assert sum(share != "0%" for share in shares) == page.locator("#trust a").count() == 2
