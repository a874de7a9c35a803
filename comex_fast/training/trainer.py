"""The parts that train, handed over ready. They hold no novel label and no test label, and know no method."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace

from torch import Tensor

from comex_fast.config import Config
from comex_fast.data.task import Task
from comex_fast.discovery.survey import Survey
from comex_fast.encoders.ops import Backends
from comex_fast.encoders.own_module import OwnEncoder
from comex_fast.machine.process import Machine, seed_torch
from comex_fast.methods.built_in import method_of
from comex_fast.methods.hooks import Hooks
from comex_fast.methods.method import Method, Tools
from comex_fast.methods.model import ModelWithHeads
from comex_fast.methods.ops import Ops
from comex_fast.runs.folder import RunFolder, write_tensors
from comex_fast.training.cuda_graph import Replays
from comex_fast.training.feeds import Feed
from comex_fast.training.kernel_choice import KernelChoice
from comex_fast.training.loop import fit
from comex_fast.training.optimisers import Rates
from comex_fast.training.phases import Phase, plan_discovery
from comex_fast.training.step import Step

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trainer:
    config: Config
    machine: Machine
    model: ModelWithHeads
    feed: Feed
    kernels: KernelChoice = field(default_factory=KernelChoice)
    own_method: type[Method] | None = None
    hooks: Hooks = Hooks()

    @property
    def method(self) -> type[Method]:
        return self.own_method or method_of(self.config)

    def plan_discovery(self, task: Task, survey: Survey | None) -> Phase:
        config, ranks, known = self.config, self.machine.world.size, len(task.base_names)
        survey = None if self.method.takes_whole_pile else survey
        surveyed = self.feed.trainable(task.with_labels(survey.labels) if survey else task)
        if not len(surveyed.novel):  # A survey may find nothing novel.
            return replace(plan_discovery(task, config, ranks, self.method), epochs=0)
        phase = plan_discovery(surveyed, config, ranks, self.method)
        if survey is None or self.feed.live is None:  # Other feeds may train on a sample.
            return phase
        return replace(phase, surveyed=survey.labels[survey.labels >= known] - known)

    def build_step(self, phase: Phase) -> Step:
        (runtime, world), seed, is_discovery = self.machine, phase.schedule.seed, bool(phase.sampler.novel_rows)
        backends = Backends(runtime.backend, self.kernels.replaced.get(phase.name, {}))
        self.feed.prepare(phase, backends)
        seed_torch(seed, runtime.device)  # The same weights and noise, whether or not a phase ran just now.
        hooks = self.hooks if is_discovery else Hooks()
        method = phase.built(self.model.experts, self.model.encoder, self.config, Ops.of(backends.bound), hooks)
        has_callers_code = self.hooks != Hooks() or self.own_method or isinstance(self.model.encoder, OwnEncoder)
        rates = Rates(phase.schedule, phase.weight_decay, not (phase.schedule.as_in_gcd and is_discovery))
        return Step(self.feed.embedder, method, runtime, world, rates, one_graph=not has_callers_code)

    def fit(self, phase: Phase, run: RunFolder, score: Callable[[int], dict[str, float]] | None = None) -> Tensor:
        """Run the phase from its checkpoint to its end. Returns each head's loss in the last epoch.

        `score` gives a head's figures for the log, after each round.
        """
        (runtime, world), step = self.machine, self.build_step(phase)
        for warning in step.method.advice(phase.sampler) if world.is_first else ():
            logger.warning("%s", warning)
        with closing(Replays(runtime.device)) as replays:
            tools = Tools(
                phase.sampler,
                world,
                self.feed.live,
                phase.surveyed,
                replayed=replays if runtime.cuda_graph else lambda work: work,
                note_cost=lambda stage, flop: run.ledger.enter(stage, flop=flop),
                note_first_clusters=lambda clusters: write_tensors(run.first_clusters, {"clusters": clusters}),
            )
            losses = fit(phase, step, self.feed, run, self.config, tools, score)
            step.method.finish(tools)
        return losses
