"""The process-wide state that a job needs. A job puts back what it changes; only the command line tunes malloc."""

import ctypes
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from comex_fast.machine.runtime import Runtime, resolve
from comex_fast.machine.world import World, joined
from comex_fast.settings.groups import Execution


class Machine(NamedTuple):
    runtime: Runtime
    world: World


@contextmanager
def started(execution: Execution) -> Iterator[Machine]:
    """The device that `execution` asks for, and the ranks that torchrun has started."""
    runtime = resolve(execution)
    with using(runtime.device), joined(runtime.device) as world:
        yield Machine(replace(runtime, cuda_graph=runtime.cuda_graph and world.can_be_captured), world)


@contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Within this block the device is current, cuDNN times its algorithms, and torch's random numbers are ours."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device.index] if device.type == "cuda" else []))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
            stack.enter_context(warnings.catch_warnings())
            # Logits and losses are float32 on purpose, and an idle process for trials ends on purpose.
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores|A worker stopped while some jobs")
        yield


def seed_torch(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` would also seed the caller's other cards, which `using` does not put back."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def keep_freed_memory() -> None:
    """Stop glibc from unmapping each large tensor, which makes every CPU step fault its pages in again.

    This cannot be undone.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(arena_max, 1)  # The other arenas map their large blocks regardless.


def return_freed_memory() -> None:
    """Give back the heap's unused pages. Kept memory fragments, so a long pass over images would keep growing."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
