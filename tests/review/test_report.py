"""report.html, in a real browser."""

import numpy as np
import pytest

import comex_fast
from comex_fast.report.groups import collapse_warning, describe_groups
from comex_fast.report.thumbnails import letters
from helpers import KNOWN, PILE, album_config


@pytest.fixture(scope="module")
def opened(album, browser):
    """The page, and anything that it fetched, alerted or complained of."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("dialog", lambda dialog: events.append(dialog.message) or dialog.dismiss())
    page.on("console", lambda message: events.append(message.text))
    page.goto((album / "run/report.html").as_uri())
    return page, events


def test_the_page_stands_alone_and_shows_every_picture(opened, album):
    page, events = opened
    assert events == [(album / "run/report.html").as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    parts = {"#maps img": 1, "#curves img": 0, ".confusion": 2, "#agreement": 0, ".warning": 0}
    parts |= {".gallery": 5, "#label-4 .typical img": 8, "#label-4 .doubtful img": 4}
    assert {selector: page.locator(selector).count() for selector in parts} == parts


def test_sizes_and_the_confusion_matrix_hold_the_counts(opened):
    page, _ = opened
    assert page.locator("#sizes td:nth-child(3)").all_inner_texts() == ["70", "30", "15", "8", "8"]
    rows = page.locator("table.confusion").last.locator("tbody tr").all_inner_texts()
    assert {row.split("\t")[0].strip(): row.split()[-1] for row in rows} == {name: str(n) for name, n in PILE.items()}


def test_names_stay_text(opened):
    page, _ = opened
    assert (
        KNOWN[0] in page.locator("#sizes .name").all_inner_texts() and not page.locator("#sizes b, [onerror]").count()
    )
    assert "\"'><img src=x onerror=alert(1)>" in page.locator(".gallery img").first.get_attribute("alt")


def test_labels_are_keyed_by_letters(opened):
    page, _ = opened
    assert sorted(page.locator("#sizes .key").all_inner_texts()) == list("ACDEF")  # The pile lacks B.
    assert [letters(place) for place in (25, 26, 27, 701, 702)] == ["Z", "AA", "AB", "ZZ", "AAA"]


def test_it_fits_a_phone(opened):
    page, _ = opened
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_group_has_its_nearest_known_class_and_its_heads_agreement():
    units, confidences = np.array([[0.0, 1], [0.6, 0.8], [-0.6, 0.8], [0, 1]]), np.array([0.9, 0.3, 0.5, 0.9])
    heads = np.array([[0, 0, 0, 0], [1, 1, 0, 0]])
    (group,) = describe_groups(units, np.full(4, 2), confidences, heads, np.eye(2), labels=3)
    assert (group.nearest_known, group.agreement, group.typical, group.doubtful) == (1, 0.75, (0, 3), (1, 2))


@pytest.mark.parametrize(
    ("sizes", "words"), [([9, 0], "Every novel"), ([19, 1], "95% of"), ([5, 5, 0, 0], "2 of the 4"), ([8, 2], None)]
)
def test_collapse_warnings(sizes, words):
    warning = collapse_warning(np.repeat(np.arange(len(sizes)), sizes), len(sizes))
    assert (warning and warning[: len(words)]) == words


def test_it_speaks_of_heads_only_where_they_answer_and_gives_no_confidence(album, dinov2, tmp_path):
    comex_fast.train(album_config(album, dinov2, tmp_path, method="uno", epochs=2, report=True))
    of_survey, of_heads = ((run / "report.html").read_text(encoding="utf-8") for run in (album / "run", tmp_path))
    assert "Heads agree" not in of_survey and "Method none, recipe best, labels from the survey" in of_survey
    assert "Heads agree" in of_heads and "Method uno, recipe best, labels from the heads" in of_heads
    assert "t-SNE of the outputs" in of_heads and "Loss in discovery" in of_heads
    assert "onfidence" not in of_survey + of_heads
