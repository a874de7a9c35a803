"""Loads the next batches in background threads while a step runs."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from comex_fast.data.loading_lock import own_turn

Request = TypeVar("Request")
_submitted: WeakSet[Future[list[Tensor]]] = WeakSet()


def prefetched(
    load: Callable[[Request], list[Tensor]], requests: Iterable[Request], depth: int, device: torch.device
) -> Generator[list[Tensor], None, None]:
    """`map(load, requests)`, with `depth` requests under way at a time."""
    if depth == 0:
        yield from map(load, requests)
        return

    def work(request: Request) -> list[Tensor]:
        if device.type != "cuda":
            return load(request)
        stream = _stream(device, threading.get_ident())
        with torch.cuda.device(device), torch.cuda.stream(stream), own_turn():
            tensors = load(request)
        stream.synchronize()
        return tensors

    def hand_over(future: Future[list[Tensor]]) -> list[Tensor]:
        tensors = future.result()
        if device.type == "cuda":
            for tensor in tensors:  # Its memory must not return to the loading stream while the step still reads it.
                tensor.record_stream(torch.cuda.current_stream(device))
        return tensors

    with ThreadPoolExecutor(depth) as pool:
        pending: deque[Future[list[Tensor]]] = deque()
        for request in requests:
            pending.append(pool.submit(work, request))
            _submitted.add(pending[-1])
            if len(pending) > depth:
                yield hand_over(pending.popleft())
        while pending:
            yield hand_over(pending.popleft())


def finish_loading() -> None:
    """Wait for the requests under way. No more start until the next batch is asked for."""
    wait(list(_submitted))


@cache
def _stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """A thread's own stream. High-priority streams come from another pool than the one that captures graphs."""
    return torch.cuda.Stream(device, priority=-1)
