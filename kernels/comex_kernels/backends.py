"""Chooses between the Triton kernels and the plain torch versions."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from comex_kernels import plain

Backend = Literal["auto", "triton", "torch"]

HAS_TRITON = find_spec("triton") is not None
if HAS_TRITON:
    from comex_kernels import fused

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def missing_to_build(*compilers: str) -> str | None:
    """What this machine lacks to build a Python extension with one of these compilers, as Triton and Inductor do."""
    if not any(map(shutil.which, compilers)):
        return f"a compiler ({' or '.join(compilers)})"
    # Debian's own scheme names a folder under /usr/local that holds no headers.
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY") or ""
    return None if any(Path(folder, "Python.h").exists() for folder in folders) else "Python.h (from python3-dev)"


MISSING_FOR_LAUNCHER = missing_to_build(*([os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))


def triton_is_interpreted() -> bool:
    return HAS_TRITON and fused.INTERPRETED


def why_not_triton(device: torch.device) -> str | None:
    """The reason that the kernels cannot run on this device, if there is one."""
    if not HAS_TRITON:
        return "Triton is not installed"
    if device.type in ("cuda", "cpu") and fused.INTERPRETED:
        return None
    if device.type == "cuda":
        return MISSING_FOR_LAUNCHER and f"Triton needs {MISSING_FOR_LAUNCHER} to build its launcher"
    return (
        f"the kernels need a CUDA device, not {device.type}; "
        "to interpret them on a CPU, set TRITON_INTERPRET=1 before Triton is first imported"
    )


def select(backend: Backend, **floats: Tensor | None) -> ModuleType:
    """Check an op's floating-point arguments and return the module that will compute it."""
    tensors = {name: tensor for name, tensor in floats.items() if tensor is not None}
    device = next(iter(tensors.values())).device
    for name, tensor in tensors.items():
        if tensor.dtype not in (*KERNEL_DTYPES, torch.float64):
            raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, not {tensor.dtype}")
        _require_device(name, tensor, device)
        if tensor.numel() == 0:
            raise ValueError(f"{name} is empty: its shape is {tuple(tensor.shape)}")
    return select_for(backend, device, any(tensor.dtype == torch.float64 for tensor in tensors.values()))


def require_indices(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    _require_device(name, tensor, device)


def _require_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other arguments are on {device}")


def select_for(backend: Backend, device: torch.device, has_float64: bool = False) -> ModuleType:
    """The module that computes an op on this device."""
    if backend == "torch":
        return plain
    if backend == "auto":
        return fused if device.type == "cuda" and not has_float64 and not why_not_triton(device) else plain
    if backend != "triton":
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if has_float64:
        raise TypeError("the Triton kernels do not take float64; use backend='torch'")
    if reason := why_not_triton(device):
        raise RuntimeError(f"backend='triton' cannot run: {reason}")
    return fused
