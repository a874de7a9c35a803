"""The failures that the command line reports as a message, without a traceback."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """A setting, file or folder that the user can correct. Exit status 2."""


class TrainingError(RuntimeError):
    """A run that cannot go on. Its last checkpoint is intact. Exit status 1."""


class Stopped(KeyboardInterrupt):
    """A signal asked the run to stop, and it saved first."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("stopped after saving a checkpoint; the same command resumes")
        self.signal_number = signal_number


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f'{module} cannot be imported ({error}); run: pip install "comex-fast[{extra}]"') from error


def some_of(names: Sequence[str], most: int = 5) -> str:
    """The first few, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
