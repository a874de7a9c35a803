"""A stand-in for two CUDA cards, so that the GPU path can be run and counted on any Linux machine.

Torch and Triton see an H100, and run their real device checks, compilers and capture code. There are two modes:

- Counting: kernels are compiled and launched but do nothing, so tensors hold rubbish and any size is cheap.
- With values: each op is also computed on the CPU, and nothing is compiled. Whole jobs then give true results.

Its times are the host's alone, and are never a result.
"""

import os
from pathlib import Path

from bench.null_gpu.build import build, why_unavailable

__all__ = ["environment", "has_no_values", "is_active", "why_unavailable"]

MODE = "NULL_GPU"
LIBRARY = "NULL_GPU_LIBRARY"


def environment(values: bool) -> dict[str, str]:
    """The variables under which a Python process, and those that it starts, find the null GPU."""
    library, here = build(), Path(__file__).parent
    folder, root = str(library.parent), here.parent.parent
    changes = {
        MODE: "values" if values else "counting",
        LIBRARY: str(library),
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": folder,
        "PYTHONPATH": os.pathsep.join(map(str, [here / "startup", root, root / "kernels"])),
        "TRITON_INTERPRET": str(int(values)),
        "TORCHDYNAMO_DISABLE": str(int(values)),
        "TORCH_DISABLE_NATIVE_JIT": str(int(values)),  # Torch's own Triton kernels cannot be interpreted.
        # What is tuned against a device that takes no time must not reach a real one's caches.
        "TRITON_CACHE_DIR": f"{folder}/triton",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return inherited | changes


def is_active() -> bool:
    return MODE in os.environ


def has_no_values() -> bool:
    return os.environ.get(MODE) == "counting"
