"""A fast trainer for novel class discovery by the ComEx method.

Importing this package loads neither torch nor Triton: each job does that when it is called.
"""

from comex_fast.api import embed, evaluate, load, train
from comex_fast.config import Config
from comex_fast.errors import InputError, TrainingError
from comex_fast.presets import preset

__all__ = ["Config", "InputError", "TrainingError", "embed", "evaluate", "load", "preset", "train"]
