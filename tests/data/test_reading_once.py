"""Tiny pictures are indexed and decoded from one read, in threads or in worker processes."""

import builtins
import io
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from comex_fast import preset
from comex_fast.data.batching.crops import centre_crops
from comex_fast.data.batching.resident import central_squares
from comex_fast.data.batching.torch_loader import TorchLoader
from comex_fast.data.decoding import workers
from comex_fast.data.decoding.probing import Kind, file_digest, probe
from comex_fast.data.finding import index
from helpers import photo

SIZE = 32


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "pictures"
    folder.mkdir()
    for number, suffix in enumerate(["png", "jpg", "webp", "bmp"]):
        photo(number, (SIZE, SIZE)).save(folder / f"exact.{suffix}")
        photo(number, (64, 45)).save(folder / f"wide.{suffix}")
    photo(5, (20, 20)).convert("LA").save(folder / "grey.png")
    return folder


@pytest.fixture
def opens(monkeypatch, folder):
    counts, real_open = Counter(), io.open

    def counting_open(file, *arguments, **options):
        if str(file).startswith(str(folder)):
            counts[str(file)] += 1
        return real_open(file, *arguments, **options)

    monkeypatch.setattr(io, "open", counting_open)
    monkeypatch.setattr(builtins, "open", counting_open)
    return counts


def open_decoder(folder):
    images = index.index_folder(folder, folder.parent / "cache").readable([])
    return TorchLoader(images, torch.device("cpu"), preset(image_size=SIZE).preprocessing, 2, 1, 0)


def one_by_one(decoder):
    return decoder.load(np.arange(len(decoder.images)), [centre_crops(decoder.sizes, SIZE, 1.0)])[0][0]


def test_a_run_opens_each_tiny_file_once(folder, opens):
    for _ in "first", "with the stored index":
        opens.clear()
        decoder = open_decoder(folder)
        squares = central_squares(decoder, SIZE)
        assert opens == dict.fromkeys(decoder.images.paths, 1)
        assert torch.equal(squares, one_by_one(decoder))


def test_only_tiny_pictures_are_kept_and_only_so_many(folder, monkeypatch):
    photo(6, (65, 64)).save(folder / "larger.png")
    images = open_decoder(folder).images
    assert images.digests[images.sizes[:, 0] <= 64].tolist() == list(images.decoded)
    monkeypatch.setattr(index, "_MOST_DECODED", len(images) - 1)
    assert not index.index_folder(folder, folder.parent / "other cache").decoded


def test_processes_give_the_same_records_pixels_and_skipped_files(folder, opens, monkeypatch, caplog):
    monkeypatch.setattr(workers, "_FILES_FOR_A_PROCESS", 2)
    monkeypatch.setattr(index.joblib, "cpu_count", lambda: 2)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20_000)
    good = (folder / "exact.png").read_bytes()
    (folder / "corrupt.png").write_bytes(good[:60] + bytes(len(good) - 80) + good[-20:])
    (folder / "empty.png").touch()
    photo(6, (120, 90)).save(folder / "larger.jpg")
    photo(7, (300, 200)).save(folder / "over the limit.jpg")

    for _ in "first", "with the stored index":
        opens.clear()
        caplog.clear()
        decoder = open_decoder(folder)
        images, squares = decoder.images, central_squares(decoder, SIZE)
        assert not any(Path(path).stem in ("exact", "wide") for path in opens)
        assert decoder.damaged == {0} and caplog.text.count("Skipping") == 1
        assert torch.equal(squares, one_by_one(decoder))
        facts = [probe(str(path)) for path in sorted(folder.iterdir())]
        readable = [fact for fact in facts if fact[2] != Kind.DAMAGED]
        assert len(readable) == len(facts) - 2
        assert np.column_stack([images.sizes, images.kinds]).tolist() == list(map(list, readable))
        assert images.digests.tolist() == list(map(file_digest, images.paths))


def test_the_workers_neither_run_the_callers_script_nor_import_torch(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, sys
from comex_fast.data.decoding.workers import map_files
print("started", flush=True)
seen = set(map_files(lambda _: (os.getpid(), "torch" in sys.modules), range(2000), cores=2))
print({(pid == os.getpid(), has_torch) for pid, has_torch in seen})
""")
    run = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=300)
    assert (run.stdout, run.stderr) == ("started\n{(False, False)}\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="a process keeps its parent's number there")
def test_the_workers_end_when_their_caller_is_killed():
    program = """
import os, signal
from comex_fast.data.decoding.workers import map_files
for _ in map_files(abs, range(2000), cores=2):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    # This returns only once every process that shares the pipes has ended.
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=300).returncode == -9
