"""Replays a whole step, optimiser included, as one CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from comex_fast.errors import TrainingError

WARM_UP_CALLS = 3


class Graphed:
    """Calls `update` as it is a few times, then captures it. New shapes start that over.

    The first calls are real steps, and they finish compilation and cuDNN's search. Capturing runs nothing, so no
    state needs saving or restoring. `update` must keep its results in tensors that it changes in place.
    """

    def __init__(self, update: Callable[[Sequence[Tensor]], None], device: torch.device) -> None:
        self.update, self.device = update, device
        self.stream = torch.cuda.Stream(device)
        self.inputs: list[Tensor] = []
        self.calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Sequence[Tensor]) -> None:
        if [tensor.shape for tensor in batch] != [tensor.shape for tensor in self.inputs]:
            self.inputs, self.calls, self.graph = [torch.empty_like(tensor) for tensor in batch], 0, None
        for static, tensor in zip(self.inputs, batch, strict=True):
            static.copy_(tensor)
        self.calls += 1

        if self.calls <= WARM_UP_CALLS:
            # On the stream of the capture, because autograd ties each parameter to the stream it was first used on.
            current = torch.cuda.current_stream(self.device)
            self.stream.wait_stream(current)
            with torch.cuda.stream(self.stream):
                self.update(self.inputs)
            current.wait_stream(self.stream)
            return
        if self.graph is None:
            self.graph = self._capture()
        self.graph.replay()

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        try:
            # Loading threads go on using CUDA meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self.update(self.inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise TrainingError(f"the step cannot be captured as a CUDA graph; use --no-cuda-graph. {error}") from error
        return graph
