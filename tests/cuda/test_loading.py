"""What only the loaders' CUDA branches do. tests/data/test_loaders.py runs on CUDA too, where there is any."""

import numpy as np
import pytest
import torch

from comex_fast import preset
from comex_fast.data.batching import batch_loader
from comex_fast.data.batching.crops import centre_crops, random_crops
from comex_fast.data.batching.prefetch import prefetched
from comex_fast.data.batching.torch_loader import TorchLoader
from comex_fast.data.decoding.decoders import TorchvisionDecoder
from comex_fast.data.finding.index import index_folder
from comex_fast.machine.runtime import resolve
from comex_fast.settings.groups import Preprocessing
from comex_fast.training.loader_choice import build_loader
from helpers import photo

ROWS = np.arange(6)


@pytest.fixture(params=["torch", "dali"])
def name(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


def open_loader(folder, name, size=(40, 30), **settings):
    for row in ROWS:
        # With its chroma at full size, a JPEG does not depend on how a decoder upsamples that.
        photo(row, size).save(folder / f"{row}.{['jpg', 'png', 'webp'][row % 3]}", subsampling=0)
    config = preset("imagenet-mini", image_size=16, loader=name, device="cuda", **settings)
    images = index_folder(folder, folder / ".cache")
    return build_loader(images, config.preprocessing, config.execution, resolve(config.execution))


def load(loader, rows):
    return loader.load(rows, [centre_crops(loader.sizes[rows], 16, 1.0)])


def test_loading_stays_off_the_default_stream(name, counting, tmp_path):
    loader = open_loader(tmp_path, name)
    with counting() as counts:
        loader.keep(ROWS[:3])
        batches = list(prefetched(lambda rows: load(loader, rows), [ROWS] * 3, 2, loader.device))
    assert counts["copies"] and not counts["on_default_stream"]
    assert batches[0][0].is_cuda


def test_kept_pictures_take_their_budget_and_no_more(name, tmp_path):
    loader = open_loader(tmp_path, name, size=(500, 375), cache_gb=0.0029, backend="torch")
    before = torch.cuda.memory_allocated()
    loader.keep(ROWS)
    assert len(loader.kept) == 5
    assert len({picture.untyped_storage().data_ptr() for picture in loader.kept.values()}) == 1
    assert 5 * 500 * 375 * 3 <= torch.cuda.memory_allocated() - before <= 2.9e6


def test_a_picture_looks_the_same_kept_fresh_or_loaded_in_parts(name, tmp_path, monkeypatch):
    loader = open_loader(tmp_path, name)
    (fresh,) = load(loader, ROWS)
    monkeypatch.setattr(batch_loader, "_PIXELS_AT_ONCE", 2000)
    (in_parts,) = load(loader, ROWS)
    loader.keep(ROWS)
    assert torch.equal(in_parts, fresh) and in_parts.stride() == fresh.stride()
    assert torch.equal(load(loader, ROWS)[0], fresh)


def test_each_view_is_cut_from_its_own_picture(name, tmp_path):
    loader, recipe = open_loader(tmp_path, name), preset("imagenet-mini").augmentation
    crops = [random_crops(np.random.default_rng(0), loader.sizes, 2, 16, recipe, (0.5, 1.0))]
    (expected,) = TorchLoader(loader.images, torch.device("cpu"), Preprocessing(16), 1, 1, 0).load(ROWS, crops)
    assert (loader.load(ROWS, crops)[0].cpu().float() - expected).abs().mean((2, 3, 4)).max() < 1


def test_without_nvjpeg_the_host_decodes(tmp_path, monkeypatch, caplog):
    def missing(*_):
        raise RuntimeError("torchvision not compiled with nvJPEG support")

    monkeypatch.setattr(TorchvisionDecoder, "decode", missing)
    loader = open_loader(tmp_path, "torch")
    assert isinstance(loader, TorchLoader) and "not compiled with nvJPEG" in caplog.text
    assert load(loader, ROWS)[0].is_cuda
