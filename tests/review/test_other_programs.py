"""The two files through LibreOffice, and the page in Firefox."""

import os
import shutil
import subprocess
from collections import Counter

import pytest

import comex_fast
from helpers import labels_of, photos_of
from page_driver import serving

NAMES = ["007", "1-2", "=x", "1e5", "TRUE", "3 May", "a;b", "é"]
# Commas, double quotes and UTF-8, with dates and other special numbers detected as a spreadsheet's user gets them.
CSV_OPTIONS = "44,34,76,1,,1033,false,true"


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if not found and not os.environ.get("COMEX_NEEDS_BROWSER"):
        pytest.skip(f"{names[0]} is not on PATH")
    return found


def test_names_survive_a_spreadsheet(run, tmp_path):
    office, review = program("soffice"), comex_fast.open_review(run)
    for number, name in enumerate(NAMES[:3]):
        review.rename(f"novel-{number}", name)
    for path, name in zip(photos_of(run, "large"), NAMES, strict=False):
        review.move([path], name)
    before, files = review.labels(), [run / "names.csv", run / "corrections.csv"]
    options = [f"--infilter=CSV:{CSV_OPTIONS}", "--convert-to", "csv:Text - txt - csv (StarCalc):44,34,76,1"]
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    subprocess.run([office, profile, "--headless", *options, "--outdir", tmp_path, *files], check=True, timeout=300)
    for file in files:
        assert (tmp_path / file.name).read_bytes() != file.read_bytes()
        shutil.copy(tmp_path / file.name, file)
    comex_fast.refine(run)
    assert review.labels() == before and not review.removed() and set(NAMES) <= set(before.values())


def test_a_sitting_in_firefox(run, tmp_path):
    binary = program("firefox-esr", "firefox")
    marionette, keys = (pytest.importorskip(f"marionette_driver.{name}") for name in ("marionette", "keys"))
    wait = pytest.importorskip("marionette_driver.wait")
    offline = {"network.dns.disabled": True, "network.connectivity-service.enabled": False}
    options = {"headless": True, "prefs": offline, "gecko_log": str(tmp_path / "gecko.log"), "workspace": str(tmp_path)}
    firefox = marionette.Marionette(bin=binary, port=0, **options)

    def find(selector):
        return firefox.find_element("css selector", selector)

    def until(selector):
        wait.Wait(firefox, timeout=60).until(lambda _: firefox.find_elements("css selector", selector))

    def do(selector, text=None):
        find(selector).click() if text is None else find(selector).send_keys(text + keys.Keys.ENTER)
        until("body[aria-busy=false]")

    try:
        firefox.start_session()
        with serving(run) as address:
            firefox.navigate(address)
            until("body[aria-busy=false]")
            do("#reply", "heron")
            do("#merge")
            do("#typed", "café")
            for selector in "#split", "#undo", ".photo", "#discard", "#refine":
                do(selector)
            until("#unapplied:empty")
            until("#refining[hidden]")
            assert not find("#error").text and find("#photos img").get_property("naturalWidth")
    finally:
        firefox.cleanup()
    sizes = Counter(labels_of(run).values())
    assert (sizes["heron"], sizes["café"], sizes["novel-2"], sizes.total()) == (70, 37, 15, 130)
