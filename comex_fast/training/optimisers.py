"""SGD, and any other optimiser that takes the encoder from it. Rates are tensors, so that a graph sees them change."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from comex_fast.machine.runtime import Runtime
from comex_fast.settings.groups import Schedule
from comex_fast.training.muon import Muon, muon_weights

# The usual values for an encoder from scratch. `encoder_lr_scale` scales the rate.
_ADAMW_RATE, _ADAMW_DECAY = 2e-3, 0.05


class Rates(NamedTuple):
    schedule: Schedule
    weight_decay: float
    decays_vectors: bool = True
    """Whether biases and the norms' gains decay too."""


class Optimisers:
    def __init__(self, embedder: nn.Module, learner: nn.Module, rates: Rates, runtime: Runtime) -> None:
        schedule, device = rates.schedule, runtime.device
        self.learning_rate = torch.zeros((), device=device)
        self._multiples: list[tuple[Tensor, float]] = []
        self.all: list[torch.optim.Optimizer] = []
        self.state: list[Tensor] = []
        """All that a checkpoint needs of them."""

        encoder, scale = [own for own in embedder.parameters() if own.requires_grad], schedule.encoder_lr_scale
        taken = {"sgd": [], "muon": muon_weights(embedder), "adamw": encoder}[schedule.optimiser]
        is_taken, is_slowed = set(taken), set(encoder if scale != 1 else ())
        rest = [own for own in learner.parameters() if own.requires_grad and own not in is_taken]
        groups: list[dict[str, Any]] = [{"params": [own for own in rest if own not in is_slowed]}]
        if slowed := [own for own in rest if own in is_slowed]:
            groups.append({"params": slowed, "lr": self._rate_times(scale)})
        groups = groups if rates.decays_vectors else [part for group in groups for part in _vectors_apart(group)]
        sgd = torch.optim.SGD(
            groups, self.learning_rate, schedule.momentum, weight_decay=rates.weight_decay, fused=True
        )
        self._add(sgd, rest, ["momentum_buffer"] if schedule.momentum else [])

        if taken and schedule.optimiser == "muon":
            muon = Muon(taken, self._rate_times(scale * schedule.muon_lr / schedule.base_lr), runtime.autocast)
            self.all.append(muon)
            self.state += muon.momenta
        elif taken:
            groups = _vectors_apart({"params": taken, "lr": self._rate_times(scale * _ADAMW_RATE / schedule.base_lr)})
            adamw = torch.optim.AdamW(groups, weight_decay=_ADAMW_DECAY, fused=True, capturable=device.type == "cuda")
            self._add(adamw, taken, ["step", "exp_avg", "exp_avg_sq"])

    def step(self, scaler: torch.amp.GradScaler) -> None:
        for rate, multiple in self._multiples:
            torch.mul(self.learning_rate, multiple, out=rate)
        for optimiser in self.all:
            scaler.step(optimiser)
            optimiser.zero_grad()
        scaler.update()

    def _rate_times(self, multiple: float) -> Tensor:
        self._multiples.append((self.learning_rate.clone(), multiple))
        return self._multiples[-1][0]

    def _add(self, optimiser: torch.optim.Optimizer, parameters: list[nn.Parameter], names: list[str]) -> None:
        """With its state. Fused SGD would create that uninitialised, and leave it so if the first step is skipped."""
        self.all.append(optimiser)
        for own in parameters:
            optimiser.state[own] = {
                name: own.new_zeros(()) if name == "step" else torch.zeros_like(own) for name in names
            }
            self.state += optimiser.state[own].values()


def _vectors_apart(group: dict[str, Any]) -> list[dict[str, Any]]:
    """A group of an optimiser as those of its matrices, and of its vectors without decay."""
    matrices, vectors = ([own for own in group["params"] if (own.ndim > 1) == is_matrix] for is_matrix in (True, False))
    parts = group | {"params": matrices}, group | {"params": vectors, "weight_decay": 0.0}
    return [part for part in parts if part["params"]]
