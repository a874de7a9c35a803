"""Pretraining and discovery as values, so that one loop runs both."""

import math
from dataclasses import dataclass

from comex_fast.config import Config, Schedule
from comex_fast.data.sampling import Sampler
from comex_fast.data.task import Task
from comex_fast.discovery.survey import Survey
from comex_fast.method.objective import Discovery, Pretraining


@dataclass(frozen=True)
class Phase:
    name: str
    objective: type[Pretraining | Discovery]
    sampler: Sampler
    epochs: int
    weight_decay: float
    schedule: Schedule
    full_size: int

    @property
    def steps(self) -> int:
        return self.epochs * self.sampler.steps_per_epoch

    @property
    def batch_rows(self) -> int:
        return self.sampler.base_rows + self.sampler.novel_rows

    def learning_rate(self, epoch: int) -> float:
        """Linear up to the base rate in the last epoch of the warm-up, then half a cosine back down."""
        schedule, warmup = self.schedule, self.schedule.warmup_epochs
        if epoch < warmup:
            share = epoch / max(1, warmup - 1)
        else:
            share = (1 + math.cos(math.pi * (epoch - warmup) / (self.epochs - warmup))) / 2
        return schedule.min_lr + share * (schedule.base_lr - schedule.min_lr)

    def rate_at(self, step: int) -> float:
        """The same curve. With a `warmup_share` it moves in every step, as a phase of a few epochs needs."""
        schedule, warmup = self.schedule, self.schedule.warmup_share
        if warmup is None:
            return self.learning_rate(step // self.sampler.steps_per_epoch)
        if step < warmup * self.steps:
            return schedule.base_lr * min(1, (step + 1) / (warmup * self.steps))
        share = (1 + math.cos(math.pi * (step / self.steps - warmup) / (1 - warmup))) / 2
        return schedule.min_lr + share * (schedule.base_lr - schedule.min_lr)

    def image_size(self, epoch: int) -> int:
        """With progressive resizing there are three sizes, because each costs a compilation."""
        start = self.schedule.start_size
        if start is None or epoch + 1 > 0.8 * self.epochs:
            return self.full_size
        return start if epoch < 0.5 * self.epochs else max(start, (start + self.full_size) // 16 * 8)


def plan_pretraining(task: Task, config: Config, ranks: int) -> Phase:
    schedule, size = config.schedule, config.preprocessing.image_size
    epochs = 0 if config.architecture.pretrained else schedule.pretrain_epochs
    sampler = Sampler.for_pretraining(task, schedule, ranks)
    return Phase("pretraining", Pretraining, sampler, epochs, schedule.pretrain_weight_decay, schedule, size)


def plan_discovery(task: Task, config: Config, ranks: int, survey: Survey | None = None) -> Phase:
    """The unlabelled images that a survey has recognised count as base."""
    schedule, size = config.schedule, config.preprocessing.image_size
    surveyed = task if survey is None else task.with_labels(survey.labels)
    epochs = schedule.epochs if len(surveyed.novel) else 0  # A survey may find nothing novel.
    sampler = Sampler.for_discovery(surveyed if epochs else task, schedule, ranks)
    return Phase("discovery", Discovery, sampler, epochs, schedule.weight_decay, schedule, size)
