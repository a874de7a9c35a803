"""Replays work as one CUDA graph, such as a whole step with its optimiser and the ranks' collectives."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from comex_fast.data.batching.prefetch import finish_loading
from comex_fast.errors import TrainingError

WARM_UP_CALLS = 3
DDP_WARM_UP_CALLS = 11
"""DistributedDataParallel times its first ten steps, and waits for the device to do so."""
Update = Callable[[Sequence[Tensor]], Any]


class Graphed:
    """Calls `update` as it is a few times, then captures it. New shapes start that over.

    The first calls are real steps, and they finish compilation and cuDNN's search. Capturing runs nothing, so no
    state needs saving or restoring. Each replay writes over the tensors that `update` returned.
    """

    def __init__(self, device: torch.device, warm_up_calls: int = WARM_UP_CALLS) -> None:
        self.device, self.warm_up_calls = device, warm_up_calls
        self.stream, self.results = _stream(device), None
        self.inputs: list[Tensor] = []
        self.calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, update: Update, batch: Sequence[Tensor]) -> Any:
        # `update` is not kept: a reference cycle with its owner would hold the graph's memory into the next phase.
        if [tensor.shape for tensor in batch] != [tensor.shape for tensor in self.inputs]:
            self.release()
            self.inputs = [torch.empty_like(tensor) for tensor in batch]
        for static, tensor in zip(self.inputs, batch, strict=True):
            static.copy_(tensor)
        self.calls += 1

        if self.calls <= self.warm_up_calls:
            with self.on_its_stream():
                return update(self.inputs)
        if self.graph is None:
            self.graph = self._capture(update)
        self.graph.replay()
        return self.results

    @contextmanager
    def on_its_stream(self) -> Iterator[None]:
        """Autograd ties each parameter to the stream of its first use, which must be the stream of the capture."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            yield
        current.wait_stream(self.stream)

    def release(self) -> None:
        """Free the graph now. NCCL does not shut down while one that holds its collectives is alive."""
        if self.graph is not None:
            self.graph.reset()
        self.inputs, self.calls, self.graph, self.results = [], 0, None, None

    def _capture(self, update: Update) -> torch.cuda.CUDAGraph:
        # A loader that synchronises the device, or a collection that frees an old graph, would spoil the capture.
        finish_loading()
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        try:
            # In the default mode, any CUDA call from DALI's threads or NCCL's watchdog would spoil it too.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self.results = update(self.inputs)
        except RuntimeError as error:
            # torch 2.11 leaves the generator as if it were still capturing, and every later draw would fail.
            generator = torch.cuda.default_generators[self.stream.device_index]
            generator.graphsafe_set_state(generator.clone_state())
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise TrainingError(f"the step cannot be captured as a CUDA graph; use --no-cuda-graph. {error}") from error
        return graph


class Replays:
    """Graphs for the work that a method repeats between steps. A function takes tensors, and then any constants."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.graphs = device, dict[tuple, Graphed]()

    def __call__(self, work: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._replay, work)

    def _replay(self, work: Callable[..., Any], *arguments: Any) -> Any:
        tensors = [own for own in arguments if isinstance(own, Tensor)]
        constants = arguments[len(tensors) :]
        key = work, *(tensor.shape for tensor in tensors), *constants
        if key not in self.graphs:
            self.graphs[key] = Graphed(self.device, warm_up_calls=1)
        return self.graphs[key](lambda inputs: work(*inputs, *constants), tensors)

    def close(self) -> None:
        for graphed in self.graphs.values():
            graphed.release()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, because a parameter may train in several."""
    return torch.cuda.Stream(device)
