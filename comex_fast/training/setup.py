"""Assembles a run from its settings: the data, the model, the feed and each phase's step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from comex_fast.config import LARGE_VIEWS, Config
from comex_fast.data.photos import load_photos
from comex_fast.data.sources import load_benchmark
from comex_fast.data.task import Task, Truth
from comex_fast.discovery.survey import Survey
from comex_fast.errors import InputError
from comex_fast.machine.memory import advising_on_memory, check_queue_fits
from comex_fast.machine.runtime import Runtime, resolve
from comex_fast.machine.world import World, joined
from comex_fast.method.model import Model, build_model
from comex_fast.ops import EncoderOps, Ops
from comex_fast.training.embedder import Embedder
from comex_fast.training.feeds import Feed, ImageFeed
from comex_fast.training.frozen_feed import FrozenFeed
from comex_fast.training.kernel_check import choose_backends, encoder_faults, objective_faults
from comex_fast.training.kernel_race import race, slower_ops
from comex_fast.training.loader_choice import build_loader
from comex_fast.training.op_calls import encoder_calls, objective_calls
from comex_fast.training.phases import Phase, plan_phases
from comex_fast.training.step import Step
from comex_kernels import Backend

logger = logging.getLogger(__name__)


@dataclass
class Setup:
    """Everything that training uses. It holds no novel label and no test label."""

    config: Config
    runtime: Runtime
    world: World
    task: Task
    survey: Survey | None = None
    replaced_kernels: dict[str, Backend] = field(default_factory=dict)
    kernel_times: dict[str, dict[str, float]] = field(default_factory=dict)
    """Milliseconds on each backend, for the ops that `auto` has timed."""

    @cached_property
    def model(self) -> Model:
        config = self.config
        torch.manual_seed(config.schedule.seed)
        with self.world.first_rank_first():
            model = build_model(config)
        if config.schedule.sync_batch_norm and self.world.size > 1:
            if self.runtime.device.type != "cuda":
                raise InputError("--sync-batch-norm needs CUDA devices")
            torch.nn.SyncBatchNorm.convert_sync_batchnorm(model.encoder)
        model.encoder.channels_last()
        return model.to(self.runtime.device)

    @cached_property
    def feed(self) -> Feed:
        config, encoder = self.config, self.model.encoder
        loader = build_loader(self.task.images, encoder.preprocessing, config.execution, self.runtime)
        images = ImageFeed(loader, encoder, config.augmentation, self.runtime, self.world)
        return (
            FrozenFeed(images, self.task, config, self.model.whitening) if config.architecture.frozen_views else images
        )

    @property
    def discovery_task(self) -> Task:
        """The task, with the unlabelled images that a survey recognised counted as base."""
        return self.task if self.survey is None else self.task.with_labels(self.survey.labels)

    def phases(self) -> tuple[Phase, Phase]:
        return plan_phases(self.task, self.discovery_task, self.config, self.world.size)

    def adopt(self, survey: Survey) -> None:
        """Go on with the classes that a survey found. A model has at least one cluster, even if it stays empty."""
        model, self.survey = self.model, survey
        self.config = self.config.with_settings(num_novel_classes=max(1, survey.novel_classes))
        torch.manual_seed(self.config.schedule.seed)
        self.model = model.with_classes(self.config)
        sizes = torch.from_numpy(survey.labels).bincount(minlength=sum(self.config.data.classes))
        sizes = sizes[model.experts.num_base :].clamp(min=1)
        self.model.experts.shares = (sizes / sizes.sum()).to(model.device)

    def check_kernels(self, phase: Phase) -> None:
        """Try the objective's kernels at this phase's shapes, and replace or refuse those that fail."""
        if self.runtime.backend != "triton":
            return
        device, experts, rng = self.runtime.device, self.model.experts, torch.Generator().manual_seed(0)
        shape = LARGE_VIEWS + self.config.augmentation.small_crops, phase.batch_rows, self.model.encoder.dim
        features = torch.randn(shape, generator=rng).to(device)
        if not self.config.architecture.frozen_views:
            features = features.to(self.runtime.dtype)
        labels = torch.randint(experts.num_base, (phase.sampler.base_rows,), generator=rng).to(device)
        objective = phase.objective(experts, self.config.objective, Ops.on("torch"))
        self._replace(objective_faults(objective_calls(objective, features, labels, self.runtime)))

    def choose_encoder_kernels(self, phase: Phase) -> None:
        """Check the encoder's kernels likewise. Under `auto`, keep only those that beat torch on this card."""
        config, runtime = self.config, self.runtime
        if runtime.backend != "triton" or config.architecture.frozen_views:
            return
        calls = encoder_calls(self.model.encoder, config.augmentation, phase.batch_rows // self.world.size, runtime)
        self._replace(encoder_faults(calls))
        if config.execution.backend == "auto" and runtime.device.type == "cuda":
            working = {name: calls[name] for name in calls if name not in self.replaced_kernels}
            self.kernel_times = self.world.gather(race(working, runtime))[0]  # All ranks follow the first.
            self.replaced_kernels |= slower_ops(self.kernel_times)

    def _replace(self, own_faults: dict[str, str]) -> None:
        for faults in self.world.gather(own_faults):
            self.replaced_kernels |= choose_backends(faults, self.config.execution.backend)

    def step(self, phase: Phase) -> Step:
        embedder, ops = self.feed.embedder, Ops.on(self.runtime.backend, **self.replaced_kernels)
        if isinstance(embedder, Embedder):
            embedder.use(EncoderOps.on(self.runtime.backend, **self.replaced_kernels))
        objective = phase.objective(self.model.experts, self.config.objective, ops, phase.sampler.steps_per_epoch)
        torch.manual_seed(self.config.schedule.seed)  # The same noise whether or not an earlier phase ran just now.
        rates = phase.schedule.momentum, phase.weight_decay, phase.schedule.encoder_lr_scale
        return Step(embedder, objective, self.runtime, self.world, *rates)


@contextmanager
def set_up(config: Config) -> Iterator[tuple[Setup, Truth]]:
    runtime = resolve(config.execution)
    with joined(runtime.device) as world:
        runtime = replace(runtime, cuda_graph=runtime.cuda_graph and world.can_be_captured)
        with world.first_rank_first():
            load = load_photos if config.data.labelled else load_benchmark
            task, truth = load(config.data, Path(config.execution.cache_dir).expanduser())
        config = config.with_settings(num_base_classes=len(task.base_names))
        if world.is_first:
            logger.info("Running on %s%s", runtime, f", {world.size} processes" * (world.size > 1))
        check_queue_fits(config, runtime.device)
        with advising_on_memory(config):
            yield Setup(config, runtime, world, task), truth
