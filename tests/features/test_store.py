"""Each image is encoded once for as long as it and the encoder are unchanged."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from PIL import Image
from torch import nn

import comex_fast
from comex_fast import InputError
from comex_fast.cli import main
from comex_fast.data import images
from comex_fast.data.decoding import workers
from comex_fast.data.finding import index
from comex_fast.data.images import Images
from comex_fast.features.encoding import BATCH
from helpers import album_config, photo, trainer_for

# It embeds a folder, and kills itself after so many batches.
CHILD = """
import os, signal, sys, comex_fast
from comex_fast.features.store import FeatureStore
folder, cache, batches = sys.argv[1:]
write, written = FeatureStore.write, []
def write_or_die(store, records):
    if len(written) == int(batches):
        os.kill(os.getpid(), signal.SIGKILL)
    written.append(write(store, records))
FeatureStore.write = write_or_die
comex_fast.embed(folder, "convnet", 8, cache, device="cpu", precision="fp32")
"""


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in range(200):
        photo(seed, (20, 16)).save(tmp_path / f"photos/{seed:03d}.png")
    return tmp_path / "photos"


def embed(images, root, encoder="convnet", size=8, cache="cache"):
    return comex_fast.embed(images, encoder, size, root / cache, device="cpu", precision="fp32")


def child(photos, root, batches):
    return subprocess.Popen([sys.executable, "-c", CHILD, photos, root / "cache", str(batches)], stderr=subprocess.PIPE)


def test_after_five_photos_are_added_and_one_is_edited_six_are_encoded(photos, tmp_path, encoded):
    embed(photos, tmp_path)
    changed = [photos / name for name in ("007.png", "a.png", "b.png", "c.png", "d.png", "e.png")]
    for seed, path in enumerate(changed, 1000):
        photo(seed, (20, 16)).save(path)
    (photos / "008.png").rename(photos / "008 renamed.png")
    features = embed(photos, tmp_path)
    assert sorted(encoded[200:]) == list(map(str, changed))
    torch.testing.assert_close(features, embed(photos, tmp_path, cache="cold"))


def test_a_run_encodes_only_its_new_photo_and_decodes_it_once(album, dinov2, tmp_path, encoded, monkeypatch):
    root = shutil.copytree(album, tmp_path / "album", ignore=shutil.ignore_patterns("run"))
    photo(12345, (30, 20)).save(root / "pile/new.png")
    decoded, read = [], images.read_picture
    monkeypatch.setattr(index, "_MOST_DECODED", 0)  # As for photos of a usual size, which the index does not decode.
    for module in images, workers:
        monkeypatch.setattr(module, "read_picture", lambda path, *rest: decoded.append(path) or read(path, *rest))
    comex_fast.train(album_config(root, dinov2, tmp_path / "run"))
    comex_fast.embed(root / "pile", dinov2, 16, device="cpu", precision="fp32")
    assert encoded == decoded == [str(root / "pile/new.png")]


def test_an_augmented_view_does_not_depend_on_the_other_images(album, dinov2, tmp_path):
    def views_by_path(pile, cache):
        settings = {
            "unlabelled": pile,
            "cache_dir": tmp_path / cache,
            "frozen_views": 2,
            "method": "comex",
            "num_base_classes": 3,
        }
        with trainer_for(album_config(album, dinov2, tmp_path, **settings)) as (trainer, task):
            return {task.images.paths[row]: trainer.feed.views[:, row] for row in task.novel}

    few, many = views_by_path(album / "pile/small", "few"), views_by_path(album / "pile", "many")
    torch.testing.assert_close(few, {path: many[path] for path in few})
    assert not any(torch.allclose(*views) for views in few.values())


def test_a_killed_pass_keeps_its_finished_images(photos, tmp_path, encoded):
    killed = child(photos, tmp_path, 2)
    assert killed.wait(300) == -signal.SIGKILL, killed.stderr.read()
    features = embed(photos, tmp_path)
    assert len(encoded) == 200 - 2 * BATCH
    torch.testing.assert_close(features, embed(photos, tmp_path, cache="cold"))


def test_two_runs_share_a_store_that_a_third_has_locked(photos, tmp_path, encoded):
    (tmp_path / "cache").mkdir()
    with closing(sqlite3.connect(tmp_path / "cache/features.sqlite")) as third:
        third.execute("BEGIN EXCLUSIVE")
        runs = [child(photos, tmp_path, -1) for _ in range(2)]
        while not list(tmp_path.glob("cache/index/*.safetensors")) and runs[0].poll() is None:
            with pytest.raises(subprocess.TimeoutExpired):
                runs[0].wait(1)
    for run in runs:
        assert b"Going on without" not in run.communicate(timeout=300)[1] and run.returncode == 0
    features = embed(photos, tmp_path)
    assert not encoded
    torch.testing.assert_close(features, embed(photos, tmp_path, cache="cold"))


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.layer = scale, nn.Conv2d(3, 4, 3)

    def forward(self, images):
        return self.scale * self.layer(images).view(len(images), -1)


def test_other_weights_code_or_size_get_their_own_records(tmp_path, encoded):
    pictures, module = [photo(0)], Scaled(1)
    first = embed(pictures, tmp_path, module)
    assert torch.equal(embed(pictures, tmp_path, module), first) and len(encoded) == 1
    module.scale = 2
    torch.testing.assert_close(embed(pictures, tmp_path, module), 2 * first)
    assert not torch.equal(embed(pictures, tmp_path, Scaled(1)), first)
    assert embed(pictures, tmp_path, module, size=10).shape == (1, 4 * 8 * 8)


def test_a_file_edited_during_the_pass_is_not_stored_as_its_old_self(tmp_path, monkeypatch):
    path, read = tmp_path / "a.png", Images.read
    photo(0).save(path)
    with monkeypatch.context() as patch:
        patch.setattr(Images, "read", lambda *arguments: photo(1).save(path) or read(*arguments))
        embed([path], tmp_path)
    photo(0).save(path)
    torch.testing.assert_close(embed([path], tmp_path), embed([Image.open(path)], tmp_path))


def test_an_unreadable_file_is_named(photos, tmp_path):
    (photos / "007.png").write_text("no picture")
    with pytest.raises(InputError, match=r"cannot read .*007\.png: it is damaged"):
        embed(sorted(photos.iterdir()), tmp_path)


def test_the_cache_command_shows_the_size_and_clears_even_a_damaged_store(photos, tmp_path, capsys, caplog):
    def cache(*flags):
        assert main(["cache", "--cache-dir", str(tmp_path / "cache"), *flags]) == 0
        return capsys.readouterr().out

    expected = embed(photos, tmp_path)
    (tmp_path / "cache/index/mine.safetensors").write_text("mine")
    assert "200 features of 200 images by 1 encoders" in cache()
    assert " 0 features" in cache("--clear")
    assert [path.name for path in (tmp_path / "cache/index").iterdir()] == ["mine.safetensors"]

    (tmp_path / "cache/features.sqlite").write_bytes(b"damaged" * 1000)
    torch.testing.assert_close(embed(photos, tmp_path), expected)
    assert caplog.text.count("Going on without the feature store") == 1
    cache("--clear")
    embed(photos, tmp_path)
    assert "200 features" in cache()
