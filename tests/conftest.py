import logging
import os

import pytest
import torch

# Triton reads this when it is first imported. With a GPU, the same tests run the compiled kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from comex_kernels.backends import HAS_TRITON

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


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
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def backend(request, monkeypatch):
    if request.param == "triton":
        import kernel_guards

        kernel_guards.install(monkeypatch)
    return request.param
