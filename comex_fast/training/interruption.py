"""When to save: on a signal, by the clock, and after an epoch if that is cheap."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from comex_fast.errors import TrainingError

# Saving at the end of an epoch may take this share of the time.
_SAVING_SHARE = 0.05
_FIRST_GUESS = 1.0
"""Seconds for a save, until one has been timed."""


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C, SIGTERM and SIGUSR1 in a list, for the loop to act on. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def collect(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    names = ("SIGINT", "SIGTERM", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    previous = {number: signal.signal(number, collect) for number in numbers}
    try:
        yield received
    except Exception as error:
        # Ctrl-C also reaches the compiler's process, whose death is then no fault of the run.
        if received and not isinstance(error, TrainingError):
            raise KeyboardInterrupt from error
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class SaveClock:
    def __init__(self, minutes: float) -> None:
        self.longest, self.saved_at, self.took = 60 * minutes, time.monotonic(), _FIRST_GUESS

    def is_due(self, epoch_ended: bool) -> bool:
        elapsed = time.monotonic() - self.saved_at
        return elapsed >= self.longest or (epoch_ended and self.took <= _SAVING_SHARE * elapsed)

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.saved_at = time.monotonic()
        self.took = self.saved_at - began
