"""Compiles the stand-in library against the CUDA headers in torch's and Triton's wheels."""

import hashlib
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

_HERE = Path(__file__).parent
_SITE = Path(sysconfig.get_path("platlib"))
_CUDA, _TRITON = _SITE / "nvidia/cu13/include", _SITE / "triton/backends/nvidia/include"
_SOURCES = [_HERE / "driver.c", _HERE / "streams.c"]
# The functions that each header declares.
_DECLARATIONS = {
    _CUDA / "cuda.h": r"CUDAAPI (cu\w+)|#define cu\w+ +(?:__CUDA_API_\w+\()?(cu\w+_v\d)",
    _CUDA / "cuda_runtime_api.h": r"cudaError_t CUDARTAPI (cuda\w+)",
    _CUDA / "cublas_api.h": r"cublasStatus_t CUBLASWINAPI\s+(cublas\w+)",
    _CUDA / "cublasLt.h": r"cublasStatus_t CUBLASWINAPI\s+(cublasLt\w+)",
    _SITE / "nvidia/nccl/include/nccl.h": r"ncclResult_t\s+(?!ncclGetVersion)(nccl\w+)",
}


def why_unavailable() -> str | None:
    if sys.platform != "linux" or not shutil.which("gcc"):
        return "it needs Linux and gcc"
    if not all(path.exists() for path in [*_DECLARATIONS, _TRITON]):
        return "it needs Triton and a CUDA 13 build of torch"
    return None


def build() -> Path:
    """The library's path. It is built once for each version of its sources and of torch."""
    digest = hashlib.sha256(version("torch").encode())
    for path in (*_SOURCES, _HERE / "streams.h", Path(__file__)):
        digest.update(path.read_bytes())
    folder = _HERE.parent.parent / "build/null-gpu" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / "libcuda.so.1"
    with FileLock(folder / ".lock"):
        if not (folder / "libcuda.so").exists():
            (folder / "succeeding.c").write_text(_succeeding_functions())
            options = ["-O1", "-shared", "-fPIC", f"-I{_CUDA}", f"-I{_TRITON}", f"-Wl,-soname,{library.name}"]
            subprocess.run(["gcc", *options, *_SOURCES, folder / "succeeding.c", "-o", library], check=True)
            (folder / "libcuda.so").symlink_to(library.name)
    return library


def _succeeding_functions() -> str:
    """A weak definition of every function, which those in the C sources replace."""
    names = {
        match[match.lastindex or 0]
        for header, pattern in _DECLARATIONS.items()
        for match in re.finditer(pattern, header.read_text())
    }
    return "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in sorted(names))
