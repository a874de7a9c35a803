from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from bench.measure import DEVICE
from comex_fast.machine.process import keep_freed_memory
from comex_fast.machine.runtime import hardware_name
from comex_fast.runs.provenance import package_versions


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--jpegs", help="a folder of full-size photos, for the loader benchmarks")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "stock_allocator: runs before malloc is tuned, as the official code does")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # Tuning malloc cannot be undone within a process.
    items.sort(key=lambda item: item.get_closest_marker("stock_allocator") is None)


@pytest.fixture
def originals(request: pytest.FixtureRequest) -> Path:
    return Path(request.config.getoption("--jpegs") or pytest.skip("give --jpegs DIR to time the loaders"))


@pytest.fixture(autouse=True)
def fresh_start(request: pytest.FixtureRequest) -> Iterator[None]:
    if request.node.get_closest_marker("stock_allocator") is None:
        keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def pytest_benchmark_update_machine_info(config: pytest.Config, machine_info: dict[str, Any]) -> None:
    machine_info.clear()
    machine_info.update(hardware=hardware_name(DEVICE), versions=package_versions())
