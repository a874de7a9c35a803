"""One optimisation step: static shapes, one compiled graph, and no waiting for the device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.nn.parallel import DistributedDataParallel

from comex_fast.machine.runtime import Runtime
from comex_fast.machine.transfer import to_host, upload
from comex_fast.machine.world import World
from comex_fast.methods.batch import Rows
from comex_fast.methods.method import Method
from comex_fast.training.cuda_graph import DDP_WARM_UP_CALLS, WARM_UP_CALLS, Graphed
from comex_fast.training.embedder import Embedder
from comex_fast.training.optimisers import Optimisers, Rates


class Learner(nn.Module):
    """A batch, as the fields of `Rows` and then the embedder's inputs -> the loss and each head's loss."""

    def __init__(self, embedder: nn.Module, method: Method, world: World, has_callers_code: bool) -> None:
        super().__init__()
        self.embedder, self.objective, self.world = embedder, method, world
        self.may_leave_weights_out = has_callers_code and world.size > 1

    def forward(self, labels: Tensor, places: Tensor, indices: Tensor, epoch: Tensor, *inputs: Tensor) -> tuple:
        embedded = self.embedder(*inputs)
        features, images = embedded if isinstance(embedded, tuple) else (embedded, None)
        loss, head_losses, _ = self.objective(
            self.world.gather_rows(features), Rows(labels, places, indices, epoch), images
        )
        if self.may_leave_weights_out:  # The ranks wait for a gradient of each.
            loss = loss + 0 * sum(own.sum() for own in self.objective.parameters() if own.requires_grad)
        return loss, head_losses


class Step:
    """Calling it with a batch updates the weights and adds the losses to `totals`."""

    def __init__(
        self, embedder: nn.Module, method: Method, runtime: Runtime, world: World, rates: Rates, one_graph: bool = True
    ) -> None:
        """Without `one_graph`, code that cannot be compiled runs eagerly between the parts that can."""
        device = runtime.device
        self.runtime, self.method, self.experts = runtime, method, method.experts
        self.learner = Learner(embedder, method, world, not one_graph).to(device).train()
        self.experts.requires_grad_(False)
        for parameter in method.trained_parameters():
            parameter.requires_grad_()
        self.optimisers = Optimisers(embedder, self.learner, rates, runtime)
        self.learning_rate, self.momenta = self.optimisers.learning_rate, self.optimisers.state
        self.scaler = torch.amp.GradScaler(device.type, enabled=runtime.precision == "fp16")
        self.totals = torch.zeros(1 + self.experts.num_heads, device=device)
        """The summed loss, then each head's."""
        self._rates: Tensor | None = None
        self._taken = torch.zeros(1, dtype=torch.long, device=device)

        warm_up_calls = WARM_UP_CALLS if world.size == 1 else DDP_WARM_UP_CALLS
        self.graphed = Graphed(device, warm_up_calls) if runtime.cuda_graph else None
        # Building DistributedDataParallel counts as a use of every parameter.
        with nullcontext() if self.graphed is None else self.graphed.on_its_stream():
            self.forward = _accelerate(self.learner, runtime, world, one_graph)

    @property
    def start_up_calls(self) -> int:
        """The calls that compile and capture, after which the step runs at its full speed."""
        return 1 if self.graphed is None else self.graphed.warm_up_calls + 1

    def follow(self, rates: Sequence[float]) -> None:
        """Before the first call: give each call the next of these rates. A graph then needs no launch to set it."""
        self._rates = upload(np.array(rates, np.float32), self.runtime.device)

    def close(self) -> None:
        if self.graphed is not None:
            self.graphed.release()

    def __call__(self, batch: Sequence[Tensor]) -> None:
        if self.graphed is None:
            self._update(batch)
        else:
            self.graphed(self._update, batch)

    def _update(self, batch: Sequence[Tensor]) -> None:
        if self._rates is not None:
            torch.index_select(self._rates, 0, self._taken, out=self.learning_rate.view(1))
            self._taken += 1
        self.experts.normalise_prototypes()
        with self.runtime.autocast():
            loss, head_losses = self.forward(*batch)
        self.scaler.scale(loss).backward()
        self.optimisers.step(self.scaler)
        with torch.no_grad():
            self.method.after_step()
        self.totals += torch.cat([loss.detach()[None], head_losses])

    def state_dict(self) -> dict[str, Any]:
        """On the host."""
        device = self.runtime.device
        state = {
            "learner": self.learner.state_dict(),
            "momenta": self.momenta,
            "scaler": self.scaler.state_dict(),
            "totals": self.totals,
            "cpu_random_state": torch.get_rng_state(),
            "cuda_random_state": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }
        return to_host(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state["learner"])
        for buffer, stored in zip([self.totals, *self.momenta], [state["totals"], *state["momenta"]], strict=True):
            buffer.copy_(stored)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        torch.set_rng_state(state["cpu_random_state"])
        if state["cuda_random_state"] is not None and self.runtime.device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda_random_state"], self.runtime.device)


def backward_as_eagerly() -> AbstractContextManager:
    """What is compiled in this block has its backward pass outside autocast, so float32 work stays float32."""
    return functorch_config.patch(backward_pass_autocast="off")


def _accelerate(
    learner: Learner, runtime: Runtime, world: World, one_graph: bool
) -> Callable[..., tuple[Tensor, Tensor]]:
    if not runtime.compile:
        return learner if world.size == 1 else DistributedDataParallel(learner, broadcast_buffers=False)
    parts = _parts_to_compile(learner.embedder, runtime)
    # Each phase and image size is a new graph, and Dynamo allows a function only a few.
    for module in (learner, learner.objective, *parts):
        torch._dynamo.reset_code(type(module).forward.__code__)
    compiled: Callable[..., tuple[Tensor, Tensor]]
    if world.size == 1 and parts == [learner.embedder]:
        compiled = torch.compile(learner, fullgraph=one_graph, dynamic=False)
    else:  # Ranks exchange features between these graphs, and statistics at each synchronised batch norm.
        for part in parts:
            part.compile(dynamic=False)
        learner.objective.compile(fullgraph=one_graph, dynamic=False)
        compiled = learner if world.size == 1 else DistributedDataParallel(learner, broadcast_buffers=False)

    def forward(*batch: Tensor) -> tuple[Tensor, Tensor]:
        with torch._dynamo.config.patch(optimize_ddp=False), backward_as_eagerly():
            return compiled(*batch)

    return forward


def _parts_to_compile(embedder: nn.Module, runtime: Runtime) -> list[nn.Module]:
    """On a CPU, compiled batch norms take several times as long as torch's own, so an encoder with any stays eager."""
    has_norms = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in embedder.modules())
    if runtime.device.type == "cpu" and has_norms and isinstance(embedder, Embedder):
        return list(embedder.stages)
    return [embedder]
