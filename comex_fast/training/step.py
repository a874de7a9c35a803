"""One optimisation step: static shapes, one compiled graph, and no waiting for the device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.nn.parallel import DistributedDataParallel

from comex_fast.machine.runtime import Runtime
from comex_fast.machine.world import World
from comex_fast.method.objective import Discovery, Pretraining
from comex_fast.training.cuda_graph import DDP_WARM_UP_CALLS, WARM_UP_CALLS, Graphed
from comex_fast.training.embedder import Embedder
from comex_fast.training.muon import Muon, muon_weights


class Learner(nn.Module):
    """A batch -> the loss and each head's loss."""

    def __init__(self, embedder: nn.Module, objective: Pretraining | Discovery, world: World) -> None:
        super().__init__()
        self.embedder, self.objective, self.world = embedder, objective, world

    def forward(self, labels: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        outcome = self.objective(self.world.gather_rows(self.embedder(*inputs)), labels)
        return outcome.loss, outcome.head_losses


class Step:
    """Calling it with a batch updates the weights and adds the losses to `totals`."""

    def __init__(
        self,
        embedder: nn.Module,
        objective: Pretraining | Discovery,
        runtime: Runtime,
        world: World,
        momentum: float,
        weight_decay: float,
        encoder_lr_scale: float = 1.0,
        *,
        one_graph: bool = True,
        muon_scale: float | None = None,
        decays_vectors: bool = True,
    ) -> None:
        """Without `one_graph`, code that cannot be compiled runs eagerly between the parts that can.

        With a `muon_scale`, Muon trains the encoder's convolutions at that multiple of the encoder's rate.
        Without `decays_vectors`, biases and the norms' gains have no weight decay.
        """
        device = runtime.device
        self.runtime, self.experts = runtime, objective.experts
        self.learner = Learner(embedder, objective, world).to(device).train()
        self.experts.requires_grad_(False)
        for parameter in objective.trained_parameters():
            parameter.requires_grad_()
        convolutions = muon_weights(embedder) if muon_scale else []

        def for_sgd(module: nn.Module) -> list[nn.Parameter]:
            own = (parameter for parameter in module.parameters() if parameter.requires_grad)
            return [parameter for parameter in own if not any(parameter is weight for weight in convolutions)]

        trained = for_sgd(self.learner)

        # A tensor, so that a CUDA graph sees the rate change.
        self.learning_rate = torch.zeros((), device=device)
        self.encoder_rate, self.encoder_lr_scale = self.learning_rate.clone(), encoder_lr_scale
        groups: list[dict[str, Any]] = [{"params": trained}]
        if encoder_lr_scale != 1:
            slowed = for_sgd(embedder)
            groups = [{"params": objective.trained_parameters()}, {"params": slowed, "lr": self.encoder_rate}]
        if not decays_vectors:
            groups = [part for group in groups for part in _vectors_apart(group)]
        self.optimiser = torch.optim.SGD(groups, self.learning_rate, momentum, weight_decay=weight_decay, fused=True)
        # Fused SGD would create these uninitialised, and leave them so if the scaler skips the first step.
        self.momenta = [torch.zeros_like(parameter) for parameter in trained if momentum]
        for parameter, buffer in zip(trained, self.momenta, strict=False):
            self.optimiser.state[parameter]["momentum_buffer"] = buffer
        self.muon, self.muon_scale = None, (muon_scale or 0) * encoder_lr_scale
        if convolutions:
            self.muon = Muon(convolutions, self.learning_rate.clone(), runtime.autocast)
            self.momenta += self.muon.momenta
        self.scaler = torch.amp.GradScaler(device.type, enabled=runtime.precision == "fp16")
        self.totals = torch.zeros(1 + self.experts.num_heads, device=device)
        """The summed loss, then each head's."""

        warm_up_calls = WARM_UP_CALLS if world.size == 1 else DDP_WARM_UP_CALLS
        self.graphed = Graphed(device, warm_up_calls) if runtime.cuda_graph else None
        # Building DistributedDataParallel counts as a use of every parameter.
        with nullcontext() if self.graphed is None else self.graphed.on_its_stream():
            self.forward = _accelerate(self.learner, runtime, world, one_graph)

    @property
    def start_up_calls(self) -> int:
        """The calls that compile and capture, after which the step runs at its full speed."""
        return 1 if self.graphed is None else self.graphed.warm_up_calls + 1

    def close(self) -> None:
        if self.graphed is not None:
            self.graphed.release()

    def __call__(self, batch: Sequence[Tensor]) -> None:
        if self.graphed is None:
            self._update(batch)
        else:
            self.graphed(self._update, batch)

    def _update(self, batch: Sequence[Tensor]) -> None:
        self.experts.normalise_prototypes()
        if self.encoder_lr_scale != 1:
            torch.mul(self.learning_rate, self.encoder_lr_scale, out=self.encoder_rate)
        with self.runtime.autocast():
            loss, head_losses = self.forward(*batch)
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimiser)
        if self.muon is not None:
            torch.mul(self.learning_rate, self.muon_scale, out=self.muon.rate)
            self.scaler.step(self.muon)
            self.muon.zero_grad()
        self.scaler.update()
        self.optimiser.zero_grad()
        self.totals += torch.cat([loss.detach()[None], head_losses])

    def state_dict(self) -> dict[str, Any]:
        device = self.runtime.device
        return {
            "learner": self.learner.state_dict(),
            "momenta": self.momenta,
            "scaler": self.scaler.state_dict(),
            "totals": self.totals,
            "cpu_random_state": torch.get_rng_state(),
            "cuda_random_state": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state["learner"])
        for buffer, stored in zip([self.totals, *self.momenta], [state["totals"], *state["momenta"]], strict=True):
            buffer.copy_(stored)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        torch.set_rng_state(state["cpu_random_state"])
        if state["cuda_random_state"] is not None and self.runtime.device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda_random_state"], self.runtime.device)


def _vectors_apart(group: dict[str, Any]) -> list[dict[str, Any]]:
    """A group of the optimiser as those of its matrices, and of its vectors without decay."""
    matrices, vectors = ([own for own in group["params"] if (own.ndim > 1) == is_matrix] for is_matrix in (True, False))
    parts = group | {"params": matrices}, group | {"params": vectors, "weight_decay": 0.0}
    return [part for part in parts if part["params"]]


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
