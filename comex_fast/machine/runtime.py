"""Turns each `auto` in the execution settings into what this machine can do."""

import logging
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import Any, Literal

import joblib
import torch

from comex_fast.errors import InputError, import_extra
from comex_fast.settings.groups import Execution
from comex_kernels.backends import missing_to_build, why_not_triton

logger = logging.getLogger(__name__)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    backend: Literal["triton", "torch"]
    loader: str
    compile: bool
    cuda_graph: bool
    workers: int

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self) -> torch.autocast:
        # Autocast's cache of cast weights would outlive a CUDA graph's capture.
        mixed = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if mixed else None, mixed, cache_enabled=False)

    def describe(self) -> dict[str, Any]:
        return asdict(self) | {"device": str(self.device), "hardware": hardware_name(self.device)}

    def __str__(self) -> str:
        interpreted = " (interpreted)" if self.backend == "triton" and self.device.type == "cpu" else ""
        step = ("compiled" if self.compile else "not compiled") + ", CUDA graph" * self.cuda_graph
        return (
            f"{self.device} ({hardware_name(self.device)}), {self.precision}, "
            f"{self.backend} backend{interpreted}, {self.loader} loader, {step}"
        )


def resolve(execution: Execution) -> Runtime:
    device = find_device(execution.device)
    cores = joblib.cpu_count()  # It heeds a container's quota.
    return Runtime(
        device,
        _precision(execution.precision, device),
        _backend(execution.backend, device),
        _loader(execution.loader, device),
        compile=execution.compile and _can_compile(device),
        cuda_graph=execution.cuda_graph and device.type == "cuda",
        workers=execution.workers or max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))),
    )


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()}, {torch.get_num_threads()} threads"


def best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    # Without AMX, which a virtual machine may hide, Intel's cores convolve more slowly in bf16 than in fp32.
    is_faster = features.get("amx_bf16") or (features.get("avx512_bf16") and "Intel" not in features["cpu_name"])
    return "bf16" if is_faster else "fp32"


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"--device {name} is not a device; use auto, cpu, cuda, cuda:N or mps") from None
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise InputError(f"--device cuda:{index} is not there: torch sees {torch.cuda.device_count()} CUDA devices")
        return torch.device("cuda", index)
    if device.type != "cpu" and not (device.type == "mps" and torch.backends.mps.is_available()):
        raise InputError(f"--device {name} is not available on this machine")
    return torch.device(device.type)


def unusable_card() -> str | None:
    """A sentence about an NVIDIA card that is there, is not hidden, and that torch cannot use."""
    if (
        torch.cuda.is_available()
        or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        or not shutil.which("nvidia-smi")
    ):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, errors="replace", check=False)
    if not (card := listing.stdout.strip().partition("\n")[0]) or "No devices" in card:
        return None
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return (
        f"torch cannot use this machine's GPU (nvidia-smi says: {card}). This torch {build}, and CUDA 13 needs "
        "driver 580 or newer. Update the driver, or install a build of torch that suits it"
    )


def _precision(wanted: str, device: torch.device) -> str:
    best = best_precision(device)
    if wanted == "bf16" and best == "fp16":
        raise InputError(f"{hardware_name(device)} has no bf16; use --precision fp16")
    return best if wanted == "auto" else wanted


def _backend(wanted: str, device: torch.device) -> Literal["triton", "torch"]:
    if wanted == "torch" or (wanted == "auto" and device.type != "cuda"):
        return "torch"
    if not (reason := why_not_triton(device)):
        return "triton"
    if wanted == "triton":
        raise InputError(f"--backend triton cannot run: {reason}")
    logger.warning("Torch runs in place of the fused kernels, because %s", reason)
    return "torch"


def has_dali() -> bool:
    try:
        import_module("nvidia.dali")
    except ImportError:
        return False
    return True


def _loader(wanted: str, device: torch.device) -> str:
    if wanted == "dali":
        import_extra("nvidia.dali", "dali-cuda12" if (torch.version.cuda or "").startswith("12") else "dali-cuda13")
    # On a CPU, DALI decodes no faster than Pillow.
    return wanted if wanted != "auto" else "dali" if device.type == "cuda" and has_dali() else "torch"


def _can_compile(device: torch.device) -> bool:
    if device.type == "cuda":
        reason = why_not_triton(device)
    else:
        compiler = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
        reason = (missing := missing_to_build(compiler)) and f"torch.compile needs {missing}"
    if reason:
        logger.warning("Training uncompiled, because %s", reason)
    return not reason
