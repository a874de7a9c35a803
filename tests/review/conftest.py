import os
import shutil
from contextlib import contextmanager

import pytest
from safetensors.torch import load_file, save_file

from page_driver import Tab, serving

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program and not os.environ.get("COMEX_NEEDS_BROWSER"):
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def opened(browser):
    """Each use starts a server afresh, so a second one shows what survives a restart."""
    pytest.importorskip("flask")

    @contextmanager
    def opening(run):
        with serving(run) as address:
            tab = Tab(browser, address)
            yield tab
            tab.page.close()
        assert tab.faults == []

    return opening


@pytest.fixture
def run(album, tmp_path):
    """A copy of the album's run. Its clusters novel-0 to novel-2 are the folders large, medium and small."""
    return shutil.copytree(album / "run", tmp_path / "run")


@pytest.fixture
def mixed(run):
    """As if the survey had put the small folder into novel-1 too."""
    pile = {name: part.clone() for name, part in load_file(run / "pile.safetensors").items()}
    for name in "first_groups", "groups":
        pile[name].clamp_(max=4)
    save_file(pile, run / "pile.safetensors")
    return run
