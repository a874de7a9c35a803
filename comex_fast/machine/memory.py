"""How much memory there is, and which setting to lower when it is too little."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from comex_fast.config import Config
from comex_fast.errors import InputError, TrainingError
from comex_fast.settings.groups import LARGE_VIEWS


def total_memory(device: torch.device) -> float:
    """Bytes: a GPU's own, or this process's share of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = 8e9 if sys.platform == "win32" else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def check_heads_fit(config: Config, feature_dim: int, device: torch.device) -> None:
    """Linux grants a host allocation that it cannot back, and later kills the process without a word."""
    own = config.architecture
    mlps = 2 * (own.class_experts + own.batch_experts) * own.num_heads
    # Weights with their gradients and momenta, and the hidden layer of a step.
    numbers = 3 * (feature_dim + own.proj_dim) + 2 * LARGE_VIEWS * config.schedule.batch_size
    _check_fits("the queues", _queue_bytes(config), device, "--queue-size")
    _check_fits("the heads", 4 * mlps * own.hidden_dim * numbers, device, "--num-heads or --hidden-dim")


def check_step_fits(bytes_for_each_view: int, views: int, device: torch.device) -> None:
    if device.type == "cpu":  # A card says so itself, and its fused ops keep less.
        _check_fits("a step's activations", bytes_for_each_view * views, device, "--image-size or --batch-size")


def _check_fits(what: str, needed: float, device: torch.device, settings: str) -> None:
    if needed > (total := total_memory(device)):
        raise InputError(f"{what} need {needed / 1e9:,.0f} GB, and there are {total / 1e9:,.0f}; lower {settings}")


@contextmanager
def advising_on_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        architecture = config.architecture
        culprits = {
            "--queue-size": _queue_bytes(config) > 5e8,
            "--hidden-dim": architecture.hidden_dim * architecture.num_heads > 20_000,
            "--frozen-views": architecture.frozen_views,
            "--batch-size": True,
            "--image-size": True,
            "--cache-gb": not architecture.frozen_views,
        }
        settings = " or ".join(name for name, applies in culprits.items() if applies)
        raise TrainingError(f"out of memory; lower {settings}") from error


def _queue_bytes(config: Config) -> int:
    architecture = config.architecture
    clusters = 1 if config.data.num_novel_classes == "auto" else config.data.num_novel_classes
    numbers = 2 * architecture.proj_dim + clusters * (1 + architecture.overcluster_factor)
    return 4 * architecture.num_heads * LARGE_VIEWS * config.objective.queue_size * numbers
