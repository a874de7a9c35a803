import logging
import os
import shutil

# Workers that each use every core spin against each other. Torch reads this when it is first imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

# Triton reads this when it is first imported. With a GPU, the same tests run the compiled kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import comex_fast
from comex_fast.features import sources
from comex_kernels.backends import HAS_TRITON
from helpers import album_config, write_album


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps file indexes and cached features out of the user's own cache, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        home = str(tmp_path_factory.mktemp("home"))
        patch.setenv("HOME", home)
        patch.setenv("USERPROFILE", home)
        yield


@pytest.fixture(autouse=True)
def no_stale_log_handler():
    """The command line's handler writes to a stream that pytest closes after each test."""
    yield
    logging.getLogger("comex_fast").handlers.clear()


@pytest.fixture
def encoded(monkeypatch):
    """The path of each picture that is encoded for the feature store, once for each time that it is decoded."""
    paths, encode = [], sources.StoredFeatures._encode

    def recording(self, images, views):
        paths.extend(images.paths)
        return encode(self, images, views)

    monkeypatch.setattr(sources.StoredFeatures, "_encode", recording)
    return paths


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def kernels(monkeypatch):
    """The Triton backend's name, with its guards installed."""
    if not HAS_TRITON:
        pytest.skip("Triton is not installed")
    import kernel_guards

    kernel_guards.install(monkeypatch)
    return "triton"


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.getfixturevalue("kernels") if request.param == "triton" else "torch"


@pytest.fixture(params=["torch", "triton-0", "triton-1", "triton-2", "triton-3"])
def each_candidate(request):
    """A backend's name, with the kernels held to each of their candidates in turn."""
    name, _, position = request.param.partition("-")
    if name == "torch":
        yield name
        return
    request.getfixturevalue("kernels")
    from comex_kernels.fused import tile_table

    with tile_table.pinned(int(position)):
        yield name


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    """A folder with a tiny random DINOv2."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("dinov2")
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=4, image_size=32
    )
    torch.manual_seed(0)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor(image_mean=[0.1, 0.2, 0.3], image_std=[0.5] * 3).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def album(dinov2, tmp_path_factory):
    """known/, pile/ and a finished run/ on them, which tests must not change."""
    root = write_album(tmp_path_factory.mktemp("album"))
    comex_fast.train(album_config(root, dinov2, root / "run", truth=root / "pile", report=True))
    return root


@pytest.fixture
def own_album(album, tmp_path):
    """A copy of the album whose run knows its new place, so that a test may change all of it."""
    root = shutil.copytree(album, tmp_path / "album")
    comex_fast.evaluate(root / "run", labelled=root / "known", unlabelled=root / "pile", truth=root / "pile")
    return root
