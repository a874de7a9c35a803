"""Tries a kernel in a process of its own. An illegal access spoils a CUDA context, where torch could not take over."""

import io
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from joblib.externals import loky  # Unlike the standard library's, its processes do not run the caller's script again.

# After this long without work the process ends, and its memory on the card is free for training.
_IDLE_SECONDS = 10
_one_at_a_time = threading.Lock()


def tried_apart(trial: Callable[[Any], str | None], argument: Any, device: torch.device) -> str | None:
    """`trial(argument)`, which gives a fault or None. After a fault, the next trial gets a new process."""
    content = io.BytesIO()
    torch.save(argument, content)
    with _one_at_a_time:  # Else one thread's fault would be taken for the other's.
        try:
            has_run, fault = _process().submit(_run, trial, content.getvalue(), device).result()
        except loky.BrokenProcessPool:
            has_run, fault = True, "ended the process that tried it"
        if fault or not has_run:
            _process().shutdown()
            _process.cache_clear()
    return fault if has_run else trial(argument)


@cache
def _process() -> loky.ProcessPoolExecutor:
    return loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS)


def _run(trial: Callable[[Any], str | None], content: bytes, device: torch.device) -> tuple[bool, str | None]:
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        argument = torch.load(io.BytesIO(content), weights_only=False)
    except RuntimeError:  # A card in exclusive mode takes only one process.
        return False, None
    return True, trial(argument)
