"""Pretraining and discovery as values, so that one loop runs both."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from comex_fast.config import Config
from comex_fast.data.batching.sampling import Sampler
from comex_fast.data.task import Task
from comex_fast.methods.built_in import method_of
from comex_fast.methods.experts import Experts
from comex_fast.methods.hooks import Hooks
from comex_fast.methods.method import Method, Setup
from comex_fast.methods.ops import Ops
from comex_fast.methods.pretraining import Pretraining
from comex_fast.settings.groups import Augmentation, Schedule


@dataclass(frozen=True)
class Phase:
    name: str
    method: type[Method]
    sampler: Sampler
    epochs: int
    weight_decay: float
    schedule: Schedule
    full_size: int
    augmentation: Augmentation
    round_epochs: int = 0
    """If not 0, the rate starts over in each round of so many epochs."""
    halved_rounds: int = 0
    surveyed: np.ndarray | None = None
    """Each novel image's cluster, where a survey has given one."""

    def built(
        self, experts: Experts, encoder: nn.Module | None, config: Config, ops: Ops, hooks: Hooks = Hooks()
    ) -> Method:
        setup = Setup(config, experts, ops, encoder, len(self.sampler.task.novel), self.steps, hooks)
        with experts.base_class.device as device:
            return self.method(setup).to(device)

    def begins_round(self, epoch: int) -> bool:
        return epoch % (self.round_epochs or 1) == 0

    @property
    def views(self) -> int:
        return self.augmentation.views + self.augmentation.small_crops

    @property
    def steps(self) -> int:
        return self.epochs * self.sampler.steps_per_epoch

    @property
    def batch_rows(self) -> int:
        return self.sampler.base_rows + self.sampler.novel_rows

    def learning_rate(self, epoch: int) -> float:
        """Linear up to the base rate in the last epoch of the warm-up, then half a cosine back down."""
        schedule, warmup = self.schedule, self.schedule.warmup_epochs
        if 3 * warmup > 2 * self.epochs:  # A phase that was cut short would hardly leave it.
            warmup = self.epochs // 3
        if epoch < warmup:
            share = epoch / max(1, warmup - 1)
        else:
            share = (1 + math.cos(math.pi * (epoch - warmup) / (self.epochs - warmup))) / 2
        return schedule.min_lr + share * (schedule.base_lr - schedule.min_lr)

    def rate_at(self, step: int) -> float:
        """At its full rate, a round overwrites most of what the last one learnt. Halved rounds build on each other."""
        epoch, length = step // self.sampler.steps_per_epoch, self.round_epochs or self.epochs
        own_round, rounds = epoch // length, math.ceil(self.epochs / length)
        halvings = min(own_round, max(0, own_round + 1 + self.halved_rounds - rounds))
        return self._full_rate_at(step) / 2**halvings

    def _full_rate_at(self, step: int) -> float:
        """As `learning_rate`. With a `warmup_share` it moves in every step, as a phase of a few epochs needs."""
        schedule, warmup = self.schedule, self.schedule.warmup_share
        if warmup is None:
            return self.learning_rate(step // self.sampler.steps_per_epoch)
        # The rate falls before each round's end, because its clusters are only as good as the features are settled.
        length = (self.round_epochs or self.epochs) * self.sampler.steps_per_epoch
        steps, step = min(length, self.steps - step // length * length), step % length
        if step < warmup * steps:
            return schedule.base_lr * min(1, (step + 1) / (warmup * steps))
        share = (1 + math.cos(math.pi * (step / steps - warmup) / (1 - warmup))) / 2
        return schedule.min_lr + share * (schedule.base_lr - schedule.min_lr)

    def image_size(self, epoch: int) -> int:
        """With progressive resizing there are three sizes, because each costs a compilation."""
        start = self.schedule.start_size
        if start is None or epoch + 1 > 0.8 * self.epochs:
            return self.full_size
        return start if epoch < 0.5 * self.epochs else max(start, (start + self.full_size) // 16 * 8)


def plan_pretraining(task: Task, config: Config, ranks: int) -> Phase:
    schedule, size = config.schedule, config.view_size
    epochs = 0 if config.architecture.pretrained else schedule.pretrain_epochs
    sampler = Sampler.for_pretraining(task, schedule, ranks)
    augmentation = config.augmentation.in_pretraining()
    return Phase(
        "pretraining", Pretraining, sampler, epochs, schedule.pretrain_weight_decay, schedule, size, augmentation
    )


def plan_discovery(task: Task, config: Config, ranks: int, method: type[Method] | None = None) -> Phase:
    schedule, size, round_epochs = config.schedule, config.view_size, config.objective.target_epochs
    sampler = Sampler.for_discovery(task, schedule, ranks, bool(round_epochs))
    schedule = replace(schedule, muon_lr=schedule.muon_lr * schedule.discovery_muon_share)
    lengths = schedule.epochs, schedule.weight_decay, schedule, size, config.augmentation
    rounds = round_epochs, config.objective.halved_rounds if round_epochs else 0
    return Phase("discovery", method or method_of(config), sampler, *lengths, *rounds)
