import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from comex_fast.cli import main
from comex_fast.data.images import Images
from comex_fast.data.pack import Pack
from comex_fast.data.pack_advice import advice
from helpers import write_tree

FAST_STEP, PAPERS_STEP = 3.6e9, 21.6e9


def photos(count=50_000, size=(500, 375), **pack):
    images = Images([""] * count, np.tile(np.int32(size), (count, 1)), np.ones(count), np.zeros(count))
    return replace(images, pack=SimpleNamespace(**pack)) if pack else images


def test_the_advised_command_makes_the_advised_pack(tmp_path):
    folder = write_tree(tmp_path / "Ann's photos")
    text = advice(photos(), 128, FAST_STEP, str(folder))
    program, *arguments = shlex.split(text.split("`")[1])
    (target,) = shlex.split(text.partition("--data-dir")[2])
    assert "about 2.1 times" in text and (program, main(arguments)) == ("comex-fast", 0)
    assert Pack(tmp_path / target).pixels.shape[1:] == (160, 160, 3)


def test_a_pack_of_whole_files_is_packed_again_from_its_folder(tmp_path):
    text = advice(photos(pixels=None, is_shrunk=False), 128, FAST_STEP, tmp_path / "imagenet.pack")
    assert f"pack FOLDER {tmp_path / 'imagenet-160.pack'} --pixels --size 160`, where FOLDER" in text


@pytest.mark.parametrize(
    ("images", "image_size", "flop", "data_dir"),
    [
        pytest.param(photos(), 224, PAPERS_STEP, "data", id="the decoder keeps up"),
        pytest.param(photos(5_000), 128, FAST_STEP, "data", id="few images"),
        pytest.param(photos(), 64, 1e8, "data", id="resident"),
        pytest.param(photos(size=(213, 160)), 128, 1e8, "data", id="small files"),
        pytest.param(photos(pixels=None, is_shrunk=True), 128, FAST_STEP, "data", id="a shrunk pack"),
        pytest.param(photos(pixels=(), is_shrunk=False), 128, FAST_STEP, "data", id="raw pixels"),
        pytest.param(photos(), 128, FAST_STEP, None, id="no folder to pack"),
    ],
)
def test_no_advice_where_a_pack_would_not_help(images, image_size, flop, data_dir):
    assert advice(images, image_size, flop, data_dir) is None
