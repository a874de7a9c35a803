"""The review page, in a real browser."""

import re
import subprocess
import threading
from collections import Counter
from urllib.request import urlopen

import pytest

import comex_fast
from helpers import KNOWN, PROGRAM, album_config, correct, labels_of, photos_of, read_rows

pytest.importorskip("flask")
from comex_fast.jobs.refine import refine
from comex_fast.review.server import create_app
from page_driver import Tab, by_mouse, serving

START = {"novel-0": 70, "novel-1": 30, "novel-2": 15, KNOWN[0]: 8, "café": 8, "=bee": 0}


@pytest.fixture
def client(run):
    app = create_app(comex_fast.open_review(run), lambda progress: refine(run), lambda folder: 0, "secret")
    return app.test_client()


def first_id(client):
    return client.get("/secret/api/gallery?label=novel-2").json["ids"][0]


def without(*names):
    return {name: size for name, size in START.items() if name not in names}


def select_three(tab):
    tab.click(".photo")
    tab.click(".photo:nth-child(3)", modifiers=["Shift"])


HOSTILE = "<img src=x onerror=alert(1)>"
MOVED = START | {"novel-0": 67, "café": 11}
ACTIONS = {
    "name by keys": (lambda tab: (tab.press("n"), tab.type(HOSTILE)), without("novel-0") | {HOSTILE: 70}),
    "name by mouse": (lambda tab: by_mouse(tab, "#rename", "=1+1"), without("novel-0") | {"=1+1": 70}),
    "merge by keys": (lambda tab: (tab.press("]", "g"), tab.type("novel-2")), without("novel-1") | {"novel-2": 45}),
    "merge by mouse": (lambda tab: by_mouse(tab, "#merge", "CAFÉ "), without("novel-0") | {"café": 78}),
    "move by keys": (lambda tab: (tab.press("ArrowRight", *["Shift+ArrowRight"] * 2, "m"), tab.type("café")), MOVED),
    "move by mouse": (lambda tab: (select_three(tab), by_mouse(tab, "#move", "café")), MOVED),
    "discard by keys": (lambda tab: tab.press("ArrowRight", " ", "d"), START | {"novel-0": 69, "(discard)": 1}),
    "discard by mouse": (
        lambda tab: (tab.click("#all"), tab.click("#discard")),
        without("novel-0") | {"(discard)": 70},
    ),
    "answer": (lambda tab: (tab.press("q"), tab.type("heron")), without("novel-0") | {"heron": 70}),
    "skip": (lambda tab: (tab.press("k", "q"), tab.type("heron")), without("novel-1") | {"heron": 30}),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_an_action_shows_at_once_survives_a_restart_and_can_be_undone(opened, run, name):
    act, sizes = ACTIONS[name]
    with opened(run) as tab:
        assert tab.sizes() == START
        act(tab)
        assert tab.sizes() == sizes
    with opened(run) as tab:
        assert tab.sizes() == sizes
        tab.press("u") if "keys" in name else tab.click("#undo")
        assert tab.sizes() == START and tab.page.is_disabled("#undo")
    assert comex_fast.open_review(run).labels() == labels_of(run)


@pytest.mark.parametrize("start", ["run", "mixed"])
def test_a_split_parts_a_merged_or_a_mixed_class_and_refine_stores_it(opened, request, start):
    run = request.getfixturevalue(start)
    (run / "names.csv").write_text("cluster,name\nnovel-1,bird\nnovel-2,bird\n")
    sizes = without("novel-1", "novel-2") | {"bird": 30, "bird (2)": 15}
    with opened(run) as tab:
        tab.click("#classes button:has-text('bird')")
        tab.press("s")
        assert tab.sizes() == sizes and tab.text("#unapplied") == "45 labels to refine"
    with opened(run) as tab:
        tab.click("#refine")
        tab.page.wait_for_selector("#unapplied:empty", state="attached")
        tab.page.wait_for_selector("#refining", state="hidden")
        assert tab.sizes() == sizes and not tab.page.is_visible("#error")
    assert Counter(labels_of(run).values()) == +Counter(sizes)


@pytest.mark.parametrize("key", ["y", "o"])
def test_two_parts_of_one_class_are_asked_about_once(opened, album, dinov2, tmp_path, key):
    comex_fast.train(album_config(album, dinov2, run := tmp_path / "run", num_novel_classes=4))
    with opened(run) as tab:
        for _ in range(4):
            if tab.text("#asked") == "What is this?":
                tab.press("k")
        assert tab.text("#asked") == "Are these two the same?" and tab.page.locator("#shown img").count() == 2
        pair = next(question.labels for question in comex_fast.questions(run) if question.kind == "same")
        assert " and ".join(pair) in tab.text("#why")
        tab.press(key)
    with opened(run) as tab:
        assert len(tab.sizes()) == (6 if key == "y" else 7)
    assert pair not in [question.labels for question in comex_fast.questions(run)]


def test_the_bar_shows_while_refining_and_a_failure_is_told(browser, run, monkeypatch):
    release = threading.Event()

    def failing(path, progress):
        progress(0.5, "Halfway")
        release.wait(30)
        raise OSError("the disk is full")

    monkeypatch.setattr("comex_fast.jobs.refine.refine", failing)
    with serving(run) as address:
        tab = Tab(browser, address)
        tab.press("r")
        tab.page.wait_for_selector("#progress[value='0.5']")
        release.set()
        assert tab.page.wait_for_selector("#error").inner_text() == "the disk is full"


def test_a_photo_is_enlarged_and_its_name_stays_text(opened, run):
    with opened(run) as tab:
        for enlarge in lambda: tab.press("ArrowRight", "Enter"), lambda: tab.page.dblclick(".photo:nth-child(2)"):
            enlarge()
            assert tab.page.evaluate("document.getElementById('large-photo').decode().then(() => true)")
            assert tab.text("#large-path") in photos_of(run, "large")
            tab.press("Escape")
        assert not tab.page.locator("[onerror], nav b").count() and not tab.page.is_visible("#large")


def test_a_stale_tab_loses_nothing_of_another_s_or_of_its_own(opened, browser, run):
    with opened(run) as first:
        second = Tab(browser, first.address)
        by_mouse(first, "#rename", "heron")
        second.page.evaluate("window.onfocus = null")
        by_mouse(second, "#rename", "egret")
        second.page.wait_for_selector("#prompt[open]")
        assert "any more" in second.text("#error") and second.page.input_value("#typed") == "egret"
        second.press("Escape", "ArrowRight", "d")
        assert second.sizes() == without("novel-0") | {"heron": 70, "novel-1": 29, "(discard)": 1}


@pytest.mark.parametrize(("button", "discarded"), [("#restore", 2), ("#accept", 1)])
def test_an_old_copy_of_a_file_takes_no_answer_back_unless_the_user_says_so(opened, run, button, discarded):
    with opened(run) as tab:
        tab.press("ArrowRight", "Delete")
        old = [tuple(row.values()) for row in read_rows(run / "corrections.csv")]
        tab.press("ArrowRight", "Delete")
        correct(run, *old, (photos_of(run, "small")[0], "heron"), ("/nowhere.jpg", "heron"))
        tab.page.reload()
        tab.settle()
        assert "line 4: /nowhere.jpg" in tab.text("#problems") and "1 answer" in tab.text("#removed")
        assert tab.sizes()["(discard)"] == 2
        tab.click(button)
        assert tab.sizes() == without("novel-2") | {"heron": 15, "novel-0": 70 - discarded, "(discard)": discarded}
        assert len(read_rows(run / "corrections.csv")) == 2 + discarded and not tab.page.is_visible("#removed")


def test_the_server_refuses_other_hosts_origins_and_files(run, client):
    own = first_id(client)
    discard = {"json": {"photos": [own], "label": "(discard)"}}
    assert client.get(f"/secret/photo/small/{own}").mimetype == "image/jpeg"
    refused = [
        client.get("/secret/api/overview", headers={"Host": "rebound.example"}),
        client.get(f"/secret/photo/small/{own}", headers={"Sec-Fetch-Site": "cross-site"}),
        client.post("/secret/api/move", headers={"Origin": "http://localhost:1"}, **discard),
        client.post("/secret/api/move", headers={"Origin": "null"}, **discard),
        client.post("/secret/api/undo", data="{}"),
        client.post("/secret/api/move", json={"photos": 3}),
        client.get("/secret/photo/small/config.json"),
        client.get("/secret/static/../server.py"),
    ]
    assert [response.status_code for response in refused] == [400, 403, 403, 403, 415, 400, 404, 404]
    assert not (run / "corrections.csv").exists()


@pytest.mark.parametrize("start", ["", "/secre", "/secrets"])
def test_nothing_is_served_without_the_secret(run, client, start):
    own = first_id(client)
    refused = [client.get(start + route) for route in ("/", "/api/overview", f"/photo/small/{own}")]
    refused += [client.post(f"{start}/api/move", json={"photos": [own], "label": "(discard)"})]
    assert {response.status_code for response in refused} == {403} and not (run / "corrections.csv").exists()


def test_the_command_serves_on_loopback_at_an_address_with_a_secret(run):
    with subprocess.Popen([*PROGRAM, "review", run, "--no-browser"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+/[\w-]{32}/", server.stdout.readline())[0]
            assert b"comex-fast review" in urlopen(address).read()
        finally:
            server.kill()
