"""What a Python caller may hand to a job beside its settings."""

import hashlib
import inspect
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from comex_fast.config import Config
from comex_fast.data.finding.datasets import Datasets
from comex_fast.errors import InputError
from comex_fast.methods.hooks import Hooks
from comex_fast.methods.method import Method
from comex_fast.runs.folder import RunFolder
from comex_fast.settings.groups import DATASET, MODULE

_LIBRARIES = ("comex_fast", "torch", "builtins")
_PHRASES = {"extra_loss": "an extra loss", "targets": "targets of its own", "method": "a method of its own"}


class PythonInputs(NamedTuple):
    datasets: Datasets = Datasets()
    encoder: nn.Module | None = None
    method: type[Method] | None = None
    hooks: Hooks = Hooks()

    def settings(self) -> dict[str, Any]:
        """The settings that stand for these objects in config.json."""
        settings: dict[str, Any] = {name: DATASET for name, own in self.datasets._asdict().items() if own is not None}
        if self.encoder is not None:
            settings["encoder"] = MODULE + type(self.encoder).__name__
        if self.method is not None:
            settings |= {"method": self.method.name, "own_method": self.method.__name__}
        return settings

    def check_against(self, config: Config) -> None:
        for name in ("labelled", "unlabelled"):
            if getattr(config.data, name) == DATASET and getattr(self.datasets, name) is None:
                raise InputError(f"this run's {name} images came from Python; pass them again as {name}=...")
        if self.datasets.truth is not None and self.datasets.unlabelled is None:
            raise InputError("a list as truth needs a list or Dataset as unlabelled")

    def fingerprints(self) -> dict[str, str | bool]:
        """Of the caller's functions, for config.json."""
        return {
            name: function is not None and hashlib.sha256(repr(_essence(function)).encode()).hexdigest()[:16]
            for name, function in (self.hooks._asdict() | {"method": self.method}).items()
        }

    def check_same_code(self, description: dict[str, Any], run: RunFolder) -> None:
        """A run of format 1 says only whether it had an extra loss."""
        for name, own in self.fingerprints().items():
            stored = description.get(name, False)
            if bool(stored) != bool(own):
                had = "with" if stored else "without"
                raise InputError(f"{run} holds a run {had} {_PHRASES[name]}. Choose another --out")
            if stored not in (True, own):
                raise InputError(
                    f"{run} holds a run with another {name}{' function' * (name != 'method')}. Choose another --out"
                )


def _essence(value: Any, depth: int = 3) -> Any:
    """A function's code with the plain values and functions that it uses. Tensors and lists may change."""
    if isinstance(value, int | float | str | bytes | None):
        return value
    if isinstance(value, tuple):
        return [_essence(item, depth) for item in value]
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _essence(value.co_consts, depth)
    parts: Any = ()
    if isinstance(value, partial):
        parts = value.func, value.args, tuple(value.keywords.items())
    elif inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        parts = value.__code__, defaults, tuple(used.nonlocals.items()), tuple(sorted(used.globals.items()))
    elif inspect.ismethod(value):
        parts = value.__func__, value.__self__
    elif inspect.isclass(value):
        kinds = (kind for kind in value.__mro__ if kind.__module__.partition(".")[0] not in _LIBRARIES)
        members = (item for kind in kinds for item in vars(kind).items())
        is_method = issubclass(value, Method)
        parts = tuple(item for item in members if is_method and (item[0] == "__init__" or item[0][:2] != "__"))
    elif callable(value) and hasattr(value, "__dict__"):
        own = tuple(item for item in vars(value).items() if item[0] != "training" and not item[0].startswith("_"))
        parts = getattr(type(value), "forward", type(value).__call__), own
    return type(value).__name__, _essence(parts, depth - 1) if depth else None
