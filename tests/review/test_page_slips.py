"""What a person's slips and a changed disk do to the review page, in a real browser."""

import shutil

import comex_fast
from comex_fast.review import views
from helpers import more_photos, photos_of
from page_driver import by_mouse


def discarded(run):
    return [path for path, label in comex_fast.open_review(run).labels().items() if label == "(discard)"]


def test_a_double_press_gives_one_answer(opened, run):
    def answer_twice(tab, name, twice):
        tab.page.fill("#reply", name)
        twice()
        tab.settle()

    with opened(run) as tab:
        answer_twice(tab, "heron", lambda: tab.page.dblclick("#what button"))
        answer_twice(tab, "egret", lambda: [tab.page.press("#reply", "Enter") for _ in range(2)])
        answer_twice(tab, "wren", lambda: None)
        tab.press("Enter")
        tab.page.wait_for_timeout(700)
        # Now each question suggests an answer, which Enter alone accepts.
        answer_twice(tab, "", lambda: [tab.page.press("#reply", "Enter") for _ in range(2)])
    assert len(comex_fast.open_review(run).sorting().corrections) == 4


def test_the_enlarged_photo_is_the_one_that_is_discarded(opened, run):
    with opened(run) as tab:
        tab.click(".photo")
        tab.page.dblclick(".photo:nth-child(5)")
        first = tab.text("#large-path")
        tab.click("#large-discard")
    assert discarded(run) == [first]


def test_select_all_takes_the_photos_that_are_not_shown_yet(opened, run, monkeypatch):
    gallery = views.gallery
    monkeypatch.setattr(views, "gallery", lambda sorting, wanted, count: gallery(sorting, wanted, 20))
    with opened(run) as tab:
        assert len(tab.shown()) == 20
        tab.click("#all")
        by_mouse(tab, "#move", "heron")
        assert tab.sizes()["heron"] == 70 and "novel-0" not in tab.sizes()


def test_added_photos_have_a_filter_and_any_photo_a_search(opened, run, tmp_path):
    added = more_photos(tmp_path / "later", 9000, yellow=2, cyan=1)
    comex_fast.refine(run, add=added)
    with opened(run) as tab:
        tab.click("#only-added")
        assert sorted(tab.shown()) == sorted(map(str, added.glob("*/*")))
        tab.click("#only-added")
        tab.page.fill("#search", "9002.PNG")
        tab.settle()
        assert tab.shown() == [str(added / "cyan/9002.png")]


def test_moved_photos_are_named_and_can_be_found(opened, own_album):
    moved = shutil.move(own_album / "pile", own_album / "moved")
    with opened(own_album / "run") as tab:
        assert "131 photos are no longer in" in tab.text("#missing")
        tab.page.fill("#folder", str(moved))
        tab.click("#missing button")
        assert not tab.page.is_visible("#missing") and all(path.startswith(str(moved)) for path in tab.shown())
        assert tab.page.evaluate("document.querySelector('#photos img').decode().then(() => true)")


def test_a_failure_after_an_action_does_not_call_it_unsaved(opened, run, monkeypatch):
    def failing(*_):
        raise OSError("the share is away")

    with opened(run) as tab:
        tab.click(".photo")
        monkeypatch.setattr(views, "overview", failing)
        tab.click("#discard")
        assert tab.text("#error").startswith("That was saved") and len(discarded(run)) == 1


def test_the_page_says_how_many_photos_followed(opened, mixed):
    name = photos_of(mixed, "small")[0].rpartition("/")[2]
    with opened(mixed) as tab:
        tab.page.fill("#search", name)
        tab.settle()
        tab.click(".photo")
        by_mouse(tab, "#move", "wren")
        assert tab.text("#followed") == f"{tab.sizes()['wren'] - 1} other photos followed"
        assert tab.sizes()["wren"] == 15
