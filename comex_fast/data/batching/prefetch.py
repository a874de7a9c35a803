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

from comex_fast.data.loading_lock import own_turn, waiting

Request = TypeVar("Request")
Loaded = tuple[list[Tensor], torch.cuda.Event | None]
"""A batch, and on CUDA the event that follows its last kernel."""
_submitted: WeakSet[Future[Loaded]] = WeakSet()
_local = threading.local()


def prefetched(
    load: Callable[[Request], list[Tensor]], requests: Iterable[Request], depth: int, device: torch.device
) -> Generator[list[Tensor], None, None]:
    """`map(load, requests)`, with `depth` requests under way at a time. On CUDA the current stream waits for each."""
    if depth == 0:
        yield from map(load, requests)
        return
    queues: list[_StreamQueue] = []
    pending: deque[Future[Loaded]] = deque()

    def work(request: Request) -> Loaded:
        if device.type != "cuda":
            return load(request), None
        if not hasattr(_local, "queue"):
            _local.queue = _StreamQueue(_stream(device, threading.get_ident()))
            queues.append(_local.queue)
        with torch.cuda.device(device), torch.cuda.stream(_local.queue.stream), own_turn():
            return load(request), _local.queue.end_batch()

    def hand_over() -> list[Tensor]:
        tensors, ready = pending[0].result()
        pending.popleft()  # Only now, so that a request whose wait is interrupted is still waited for below.
        if ready is not None:
            stream = torch.cuda.current_stream(device)
            stream.wait_event(ready)
            for tensor in tensors:  # Its memory must not return to the loading stream while the step still reads it.
                tensor.record_stream(stream)
        return tensors

    with ThreadPoolExecutor(depth) as pool:
        try:
            for request in requests:
                pending.append(pool.submit(work, request))
                _submitted.add(pending[-1])
                if len(pending) > depth:
                    yield hand_over()
            while pending:
                yield hand_over()
        finally:  # Before the threads end, as they take their decoders with them.
            wait(pending)
            for queue in queues:
                queue.drain()


def hold_until_read(pictures: list[Tensor]) -> bool:
    """Keep them alive until the device has finished this thread's batch. False outside a prefetching CUDA thread."""
    if not hasattr(_local, "queue"):
        return False
    _local.queue.held += pictures
    return True


class _StreamQueue:
    """A loading thread's stream. The thread loads a batch while the device finishes the one before."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self.held: list[Tensor] = []
        self.earlier_held: list[Tensor] = []
        self.earlier_ready: torch.cuda.Event | None = None

    def end_batch(self) -> torch.cuda.Event:
        """The event that follows this batch. The one before is waited for, so pictures and buffers do not pile up."""
        ready = self.stream.record_event()
        if self.earlier_ready is not None and not self.earlier_ready.query():
            with waiting():
                self.earlier_ready.synchronize()
        self.earlier_ready, self.earlier_held, self.held = ready, self.held, []
        return ready

    def drain(self) -> None:
        self.stream.synchronize()
        self.earlier_held, self.held = [], []


def finish_loading() -> None:
    """Wait for the requests under way. No more start until the next batch is asked for."""
    wait(list(_submitted))


@cache
def _stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """A thread's own stream. High-priority streams come from another pool than the one that captures graphs."""
    return torch.cuda.Stream(device, priority=-1)
