"""A fast trainer for novel class discovery by the ComEx method.

Importing this package loads neither torch nor Triton: each job does that when it is called.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from comex_fast.api import embed, evaluate, load, open_review, questions, refine, sort, sweep, train
from comex_fast.config import Config, preset
from comex_fast.errors import InputError, TrainingError

if TYPE_CHECKING:
    from comex_fast.discovery.discoverer import Discoverer
    from comex_fast.methods.method import Method

_WITH_TORCH = {"Discoverer": "discovery.discoverer", "Method": "methods.method"}
__all__ = [
    "Config",
    "Discoverer",
    "InputError",
    "Method",
    "TrainingError",
    "embed",
    "evaluate",
    "load",
    "open_review",
    "preset",
    "questions",
    "refine",
    "sort",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _WITH_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_WITH_TORCH[name]}"), name)
