"""`pack`, and training from its file."""

import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import comex_fast
from comex_fast import InputError, preset
from comex_fast.data.finding.sources import _imagenet_set, load_benchmark
from comex_fast.data.pack import CONTENT_START, Pack
from comex_fast.jobs import pack as job
from helpers import assert_same_weights, command, photo, read_rows, tiny, write_tree

SMALL = {"num_base_classes": 2, "num_novel_classes": 2, "batch_size": 8, "queue_size": 8, "rotate": 0.0}


@pytest.fixture
def data(tmp_path):
    return write_tree(tmp_path / "data")


@pytest.mark.parametrize("settings", [{}, {"treat_as_large": True}], ids=["resident", "streamed"])
def test_own_bytes_give_the_weights_of_the_folder_which_is_no_longer_needed(settings, data, tmp_path):
    comex_fast.train(tiny(tmp_path / "folder", data_dir=data, **SMALL, **settings))
    assert command("pack", data, tmp_path / "data.pack") == 0
    shutil.rmtree(data)
    cache = tmp_path / "cache"
    comex_fast.train(tiny(tmp_path / "packed", data_dir=tmp_path / "data.pack", cache_dir=cache, **SMALL, **settings))
    assert_same_weights(tmp_path / "folder", tmp_path / "packed")
    assert not cache.exists()


def test_raw_pixels_are_the_pictures_and_train_as_they_do(tmp_path):
    data = write_tree(tmp_path / "data", size=(8, 8))
    assert command("pack", data, tmp_path / "data.pack", "--pixels") == 0
    pixels = np.stack([Image.open(data / name) for name in Pack(tmp_path / "data.pack").names])
    assert np.array_equal(load_file(tmp_path / "data.pack")["content"], pixels)
    for source in data, tmp_path / "data.pack":
        comex_fast.train(tiny(tmp_path / f"run{source.suffix}", data_dir=source, **SMALL))
    assert_same_weights(tmp_path / "run", tmp_path / "run.pack")


def test_a_size_shrinks_only_the_larger_pictures(data, tmp_path):
    photo(0, (12, 10)).save(data / "train/ant/0.png")
    job.pack(data, tmp_path / "data.pack", 15, False)
    assert {tuple(size) for size in Pack(tmp_path / "data.pack").records["size"]} == {(20, 15), (12, 10)}


@pytest.mark.parametrize("pixels", [False, True])
def test_a_stopped_pack_resumes_to_the_same_file(pixels, data, tmp_path, monkeypatch):
    job.pack(data, tmp_path / "whole.pack", 16, pixels, workers=2)
    pack_files, packed = job.pack_files, []

    def stopping(paths, *options):
        packed.extend(paths)
        if len(packed) == 12:
            raise KeyboardInterrupt
        return pack_files(paths, *options)

    for name, value in {"pack_files": stopping, "_FILES_IN_A_TASK": 4, "_BYTES_BETWEEN_SAVES": 0}.items():
        monkeypatch.setattr(job, name, value)
    with pytest.raises(KeyboardInterrupt):
        job.pack(data, tmp_path / "parts.pack", 16, pixels, workers=1)
    assert not (tmp_path / "parts.pack").exists()
    job.pack(data, tmp_path / "parts.pack", 16, pixels, workers=1)
    assert (tmp_path / "parts.pack").read_bytes() == (tmp_path / "whole.pack").read_bytes() and len(packed) == 32 + 4


@pytest.mark.parametrize("flags", [[], ["--pixels", "--size", 8]])
@pytest.mark.parametrize("place", ["cut", 20, CONTENT_START + 50, -3], ids=["cut", "header", "picture", "tables"])
def test_a_damaged_file_is_refused_by_name(place, flags, data, tmp_path):
    file = tmp_path / "data.pack"
    assert command("pack", data, file, *flags) == 0
    content = bytearray(file.read_bytes())
    if place == "cut":
        del content[-100:]
    else:
        content[place] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"data\.pack is"):
        comex_fast.train(tiny(tmp_path / "run", data_dir=file, **SMALL))


@pytest.mark.parametrize("flags", [[], ["--pixels", "--size", 8]])
def test_a_bad_picture_is_listed(flags, data, tmp_path, capsys):
    (data / "train/ant/broken.jpg").write_text("no")
    assert command("pack", data, tmp_path / "data.pack", *flags) == 0 and "broken.jpg" in capsys.readouterr().out
    comex_fast.train(tiny(tmp_path / "run", data_dir=tmp_path / "data.pack", **SMALL))
    (row,) = read_rows(tmp_path / "run/skipped.csv")
    assert row["path"].endswith("train/ant/broken.jpg") and row["reason"]


def test_another_file_is_not_replaced(data, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert command("pack", data, tmp_path / "notes") == 2 and (tmp_path / "notes").read_text() == "mine"
    assert command("pack", data, tmp_path / "own") == command("pack", data, tmp_path / "own") == 0


def test_tiny_imagenet_is_read_as_it_is_distributed(tmp_path):
    root, classes, lines = tmp_path / "tiny", [_imagenet_set("novel_a")[0], *_imagenet_set("base")[-2:]], []
    for number, name in enumerate(classes):
        for folder in root / "train" / name / "images", root / "val/images", root / "test/images":
            folder.mkdir(parents=True, exist_ok=True)
            photo(number, (8, 8)).save(folder / f"{number}.JPEG")
        (root / "train" / name / f"{name}_boxes.txt").write_text("0.JPEG\t0\t0\t7\t7\n")
        lines.append(f"{number}.JPEG\t{name}\t0\t0\t7\t7\n")
    (root / "val/val_annotations.txt").write_text("".join(lines))
    job.pack(root, tmp_path / "tiny.pack", None, False)
    for source in root, tmp_path / "tiny.pack":
        config = preset("tiny-imagenet", data_dir=source, num_base_classes=2, num_novel_classes=1)
        task, truth = load_benchmark(config.data, tmp_path / "cache")
        assert (task.base_names, truth.novel_names) == (classes[1:], classes[:1])
        assert [task.images.file_name(row) for row in truth.test] == ["1.JPEG", "2.JPEG", "0.JPEG"]
