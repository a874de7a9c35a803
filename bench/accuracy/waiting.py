"""How long `refine` and the review page keep a user waiting. `bench.answers --times` runs this."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import comex_fast
from comex_fast.io.csv_output import write_csv
from comex_fast.io.tables import markdown_table

_KNOWN, _NEW, _LABELLED, _CORRECTIONS = 10, 40, 20, 100
_PROGRAM = [sys.executable, "-m", "comex_fast"]


class _Pixels(nn.Module):
    """384 features, as DINOv2-small has, at no cost. Neither `refine` nor the page runs the encoder."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.flatten(images, 1)[:, :384]


def _finished_run(root: Path, photos: int) -> Path:
    """Fifty classes of noisy patterns, with a hundred corrections that are not applied yet."""
    rng = np.random.default_rng(0)
    patterns = rng.normal(128, 30, (_KNOWN + _NEW, 16, 16, 3))
    pile = [(root / f"pile/{number}.png", number % len(patterns)) for number in range(photos)]
    known = [(root / f"known/{label}/{number}.png", label) for label in range(_KNOWN) for number in range(_LABELLED)]
    for path, label in known + pile:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.normal(patterns[label], 30).clip(0, 255).astype(np.uint8)).save(path)
    folders = {"labelled": root / "known", "unlabelled": root / "pile", "cache_dir": root / "cache"}
    plain = {"image_size": 16, "report": False}
    comex_fast.train(comex_fast.preset(None, **folders, **plain, out=root / "run"), encoder=_Pixels())  # type: ignore[arg-type]
    write_csv(root / "run/corrections.csv", ["path", "label"], pile[:_CORRECTIONS])
    return root / "run"


def _refine_seconds(run: Path) -> float:
    began = time.perf_counter()
    subprocess.run([*_PROGRAM, "refine", run], check=True, capture_output=True)
    return time.perf_counter() - began


def _page_seconds(run: Path) -> list[float]:
    """Until the server listens, then until the first photos show, and until a move and a split are drawn."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()

        def seconds_after(key: str) -> float:
            time.sleep(1)  # The thumbnails are still loading.
            began = time.perf_counter()
            with page.expect_response("**/api/gallery*"):
                page.keyboard.press(key)
            while page.evaluate("document.body.ariaBusy") == "true":
                time.sleep(0.01)
            return time.perf_counter() - began

        marks = [time.perf_counter()]
        with subprocess.Popen([*_PROGRAM, "review", run, "--no-browser"], stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                address = next(word for word in server.stdout.readline().split() if word.startswith("http"))
                marks.append(time.perf_counter())
                page.goto(address)
                while not page.evaluate("document.querySelector('#photos img')?.naturalWidth"):
                    time.sleep(0.02)
                marks.append(time.perf_counter())
                page.keyboard.press("ArrowRight")
                page.keyboard.press("m")
                page.keyboard.type("heron")
                actions = [seconds_after(key) for key in ("Enter", "s")]
            finally:
                server.terminate()
    return [*np.diff(marks), *actions]


def times_table() -> str:
    rows = []
    for photos in 2500, 20_000:
        with tempfile.TemporaryDirectory() as root:
            run = _finished_run(Path(root), photos)
            rows.append([f"{photos:,}", *(f"{value:.2f}" for value in (_refine_seconds(run), *_page_seconds(run)))])
    return markdown_table(["Photos", "refine", "Server starts", "Page opens", "A move", "A split"], rows)
