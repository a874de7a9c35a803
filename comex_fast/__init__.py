"""A fast trainer for novel class discovery by the ComEx method.

Importing this package loads neither torch nor Triton: each job does that when it is called.
"""

from typing import TYPE_CHECKING, Any

from comex_fast.api import embed, evaluate, load, open_review, questions, refine, sort, sweep, train
from comex_fast.config import Config
from comex_fast.errors import InputError, TrainingError
from comex_fast.presets import preset

if TYPE_CHECKING:
    from comex_fast.discovery.discoverer import Discoverer

__all__ = [
    "Config",
    "Discoverer",
    "InputError",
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
    if name != "Discoverer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from comex_fast.discovery.discoverer import Discoverer

    return Discoverer
