"""What the trainer knows of any method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from comex_fast.config import Config
from comex_fast.data.batching.sampling import Sampler
from comex_fast.features.sources import LiveFeatures
from comex_fast.machine.world import World
from comex_fast.methods.batch import Batch, Rows
from comex_fast.methods.experts import Experts
from comex_fast.methods.hooks import Hooks, as_scalar, as_targets
from comex_fast.methods.ops import Ops


@dataclass(frozen=True)
class Setup:
    config: Config
    experts: Experts
    ops: Ops
    """The kernels that have passed their check, and torch for any other."""
    encoder: nn.Module | None = None
    novel_images: int = 0
    steps: int = 0
    hooks: Hooks = Hooks()


@dataclass(frozen=True)
class Tools:
    """For a method's work between steps. Every rank is called."""

    sampler: Sampler
    world: World
    source: LiveFeatures | None
    """The images' present features, where the whole encoder trains."""
    surveyed: np.ndarray | None
    """Each unlabelled image's cluster, where a survey has given one."""
    replayed: Callable[[Callable[..., Any]], Callable[..., Any]]
    """Turns a function of tensors into one that a card replays as a graph."""
    note_cost: Callable[[str, int], None]
    """A stage's name and FLOP."""
    note_first_clusters: Callable[[Tensor], None]


class Outcome(NamedTuple):
    loss: Tensor
    head_losses: Tensor
    targets: tuple[Tensor, ...] = ()


class Method(nn.Module):
    """A way to train the experts and the encoder. A new one needs only `loss`.

    Its own parameters train too. They and its buffers are kept in the checkpoint.
    """

    name: ClassVar[str] = "uno"
    """The built-in method whose defaults and experts it takes."""
    experts_type: ClassVar[type[Experts]] = Experts
    takes_whole_pile: ClassVar[bool] = False
    """Otherwise, the unlabelled images that a survey has recognised count as labelled."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup, self.experts, self.ops, self.settings = setup, setup.experts, setup.ops, setup.config.objective
        self.extra_loss, self.own_targets = setup.hooks

    def targets(self, batch: Batch) -> list[Tensor]:
        """The unlabelled rows' targets for each granularity, if the method has any."""
        return []

    def loss(self, batch: Batch) -> Tensor:
        """One number."""
        raise NotImplementedError

    def start(self, tools: Tools) -> None:
        """Before the first step of all, and not when a run resumes."""

    def begin_round(self, epoch: int, tools: Tools) -> None:
        """Before each round, which is `target_epochs` long or else one epoch."""

    def after_step(self) -> None:
        """After each update, without gradient. A card replays it with the step, so it must not read a value."""

    def finish(self, tools: Tools) -> None:
        """After the last step."""

    def prepare_trial(self) -> None:
        """Fill any state without which a trial of the kernels would skip some."""

    def round_flop(self, sampler: Sampler, image_flop: int) -> int:
        """What `begin_round` costs, if the encoder takes so much for an image. A budget plans with it."""
        return 0

    def advice(self, sampler: Sampler) -> list[str]:
        """Warnings about parts that would be idle in this run."""
        return []

    def trained_parameters(self) -> list[nn.Parameter]:
        unused = None if "class" in self.experts.kinds else self.experts.base_class
        experts = dict.fromkeys(self.experts.parameters())
        return [own for own in self.parameters() if own is not unused and (own in experts or own.requires_grad)]

    def forward(self, features: Tensor, rows: Rows, images: Tensor | None = None) -> Outcome:
        """features [V, Nb + Nn, D]"""
        batch = self.batch(features, rows, images)
        loss = self.with_extra_loss(as_scalar(self.loss(batch), "a method's loss"), batch)
        head_losses = loss.detach().repeat(self.experts.num_heads) if batch.head_losses is None else batch.head_losses
        return Outcome(loss, head_losses, batch.all_targets)

    def batch(self, features: Tensor, rows: Rows, images: Tensor | None = None) -> Batch:
        granularities, projections = self.experts(features, self.ops)
        batch = Batch(rows.labels, rows.places, rows.indices, rows.epoch, features, images, granularities, projections)
        batch.all_targets = tuple(self.targets(batch))
        if self.own_targets is not None:  # Over-clustering keeps its own.
            batch.all_targets = as_targets(self.own_targets(batch), batch.targets), *batch.all_targets[1:]
        return batch

    def with_extra_loss(self, loss: Tensor, batch: Batch) -> Tensor:
        return loss if self.extra_loss is None else loss + as_scalar(self.extra_loss(batch), "extra_loss")
