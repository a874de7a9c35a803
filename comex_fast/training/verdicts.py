"""Which kernels have passed their check. A verdict holds for one kind of card, one set of versions and one shape."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

import comex_kernels
from comex_fast.io.cache_folder import make_private
from comex_fast.runs.provenance import package_versions

FOLDER = "kernels"


@dataclass(frozen=True)
class Verdict:
    """An empty file says that the check passed. A fault is never kept, since mending the machine may end it."""

    cache_dir: Path
    name: str

    @classmethod
    def on(cls, trials: Any, device: torch.device, cache_dir: Path) -> "Verdict":
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        described = repr((card, torch.version.cuda, _code(), tree_map(_described, trials)))
        return cls(cache_dir, hashlib.sha256(described.encode()).hexdigest()[:32])

    def has_passed(self) -> bool:
        return (self.cache_dir / FOLDER / self.name).exists()

    def note_pass(self) -> None:
        with suppress(OSError):  # The next run then checks again.
            make_private(self.cache_dir)
            (self.cache_dir / FOLDER).mkdir(0o700, exist_ok=True)
            (self.cache_dir / FOLDER / self.name).touch()


def _described(value: Any) -> Any:
    return (*value.shape, *value.stride(), value.dtype, value.requires_grad) if isinstance(value, Tensor) else value


@cache
def _code() -> tuple[dict[str, str], str]:
    """With the kernels' own text, which a checkout changes without a new version."""
    sources = sorted(path for kind in ("*.py", "*.csv") for path in Path(comex_kernels.__file__).parent.rglob(kind))
    return package_versions(), hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
