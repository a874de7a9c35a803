from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from bench.timed.measure import DEVICE, ON_GPU
from comex_fast.machine.process import keep_freed_memory
from comex_fast.machine.runtime import hardware_name
from comex_fast.runs.provenance import package_versions


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--jpegs", help="a folder of full-size photos, for the loader benchmarks")


@pytest.fixture
def originals(request: pytest.FixtureRequest) -> Path:
    return Path(request.config.getoption("--jpegs") or pytest.skip("give --jpegs DIR to time the loaders"))


@pytest.fixture(autouse=True)
def fresh_start() -> Iterator[None]:
    if not ON_GPU:  # As the command line does, and for the baselines too.
        keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def pytest_benchmark_update_machine_info(config: pytest.Config, machine_info: dict[str, Any]) -> None:
    machine_info.clear()
    machine_info.update(hardware=hardware_name(DEVICE), versions=package_versions())
