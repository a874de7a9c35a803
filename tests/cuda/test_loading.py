"""What only the loaders' CUDA branches do. tests/data/test_loaders.py runs on CUDA too, where there is any."""

import weakref
from contextlib import closing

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


def test_no_batch_makes_the_host_wait_for_its_crops(name, counting, tmp_path):
    loader, syncs = open_loader(tmp_path, name, treat_as_large=True), []
    loader.keep(ROWS)  # The stand-in decoders wait for copies of their own.
    for count in 2, 6:
        with counting() as counts:
            list(prefetched(lambda rows: load(loader, rows), [ROWS] * count, 1, loader.device))
        syncs.append(counts["syncs"])
    assert syncs[0] == syncs[1]


@pytest.mark.parametrize("taken", [1, 4])
def test_pictures_outlive_their_crops_and_the_step_waits_for_each_batch(name, taken, tmp_path, monkeypatch):
    """The device is made to look so slow that nothing on it ends until the host waits for it."""
    loader, log, events = open_loader(tmp_path, name, treat_as_large=True), [], []
    decode, record, wait = loader.decoder.decode, torch.cuda.Stream.record_event, torch.cuda.Stream.wait_event
    synchronize_event, synchronize_stream = torch.cuda.Event.synchronize, torch.cuda.Stream.synchronize

    def logged_decode(files):
        log.append(("decode", len(events)))
        pictures = decode(files)
        weakref.finalize(pictures[0], log.append, ("dropped", len(events)))
        return pictures

    def logged_record(stream):
        events.append(record(stream))
        return events[-1]

    def logged_wait(stream, event):
        log.append(("step waits", events.index(event)))
        wait(stream, event)

    def logged_event(event):
        synchronize_event(event)
        log.append(("cropped", events.index(event)))

    def logged_stream(stream):
        synchronize_stream(stream)
        log.extend(("cropped", number) for number in range(len(events)))

    monkeypatch.setattr(loader.decoder, "decode", logged_decode)
    monkeypatch.setattr(torch.cuda.Stream, "record_event", logged_record)
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", logged_wait)
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", logged_stream)
    monkeypatch.setattr(torch.cuda.Event, "synchronize", logged_event)
    monkeypatch.setattr(torch.cuda.Event, "query", lambda _: False)
    with closing(prefetched(lambda rows: load(loader, rows), [ROWS] * 4, 1, loader.device)) as batches:
        for number in range(taken):
            next(batches)
            assert ("step waits", number) in log

    assert len(events) == min(taken + 1, 4)
    for number in range(len(events)):
        assert log.index(("cropped", number)) < log.index(("dropped", number))
    for number in range(1, len(events)):
        assert log.index(("decode", number)) < log.index(("cropped", number - 1))
    for number in range(2, len(events)):
        assert log.index(("dropped", number - 2)) < log.index(("decode", number))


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
