"""The parts that train, handed over ready. They hold no novel label and no test label."""

from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from comex_fast.config import Config
from comex_fast.data.task import Task
from comex_fast.discovery.survey import Survey
from comex_fast.encoders.own_module import OwnEncoder
from comex_fast.features.sources import LiveFeatures
from comex_fast.machine.process import Machine, seed_torch
from comex_fast.method.extensions import Extensions
from comex_fast.method.model import ModelWithHeads
from comex_fast.method.objective import Discovery
from comex_fast.method.stored_targets import StoredDiscovery
from comex_fast.ops import EncoderOps, Ops
from comex_fast.runs.folder import RunFolder
from comex_fast.training.embedder import Embedder
from comex_fast.training.feeds import Feed, ImageFeed
from comex_fast.training.head_fitting import fit_heads
from comex_fast.training.kernel_choice import KernelChoice
from comex_fast.training.loop import fit
from comex_fast.training.phases import Phase, plan_discovery
from comex_fast.training.renewal import Seen, renew_targets
from comex_fast.training.step import Step
from comex_fast.training.token_feed import TokenEmbedder
from comex_kernels import class_attention


@dataclass(frozen=True)
class Trainer:
    config: Config
    machine: Machine
    model: ModelWithHeads
    feed: Feed
    kernels: KernelChoice = field(default_factory=KernelChoice)
    extensions: Extensions = field(default_factory=Extensions)

    def plan_discovery(self, task: Task, survey: Survey | None) -> Phase:
        """For ComEx and UNO, the unlabelled images that a survey has recognised count as base."""
        config, ranks = self.config, self.machine.world.size
        is_used = survey is not None and config.method != "simgcd"
        surveyed = self.feed.trainable(task.with_labels(survey.labels) if survey and is_used else task)
        if not len(surveyed.novel):  # A survey may find nothing novel.
            return replace(plan_discovery(task, config, ranks), epochs=0)
        phase, known = plan_discovery(surveyed, config, ranks), len(task.base_names)
        return (
            replace(phase, surveyed=survey.labels[survey.labels >= known] - known)
            if survey and phase.target_epochs
            else phase
        )

    def build_step(self, phase: Phase) -> Step:
        self.feed.augment(phase.augmentation)
        (runtime, world), embedder, replaced = (
            self.machine,
            self.feed.embedder,
            self.kernels.replaced.get(phase.name, {}),
        )
        if isinstance(embedder, Embedder):
            embedder.use(EncoderOps.on(runtime.backend, **replaced))
        if isinstance(embedder, TokenEmbedder):
            embedder.block.last_norms.requires_grad_(not phase.schedule.as_simgcd)
            embedder.block.attend = partial(class_attention, backend=replaced.get("class_attention", runtime.backend))
        ops = Ops.on(runtime.backend, **replaced)
        objective = phase.objective(self.model.experts, self.config.objective, ops)
        if isinstance(objective, Discovery):
            objective.extend(self.extensions)
        seed_torch(self.config.schedule.seed, runtime.device)  # The same noise, whether or not a phase ran just now.
        rates = phase.schedule.momentum, phase.weight_decay, phase.schedule.encoder_lr_scale
        has_callers_code = self.extensions.are_used or isinstance(self.model.encoder, OwnEncoder)
        schedule = phase.schedule
        muon_scale = schedule.muon_lr / schedule.base_lr if schedule.optimiser == "muon" else None
        return Step(
            *(embedder, objective, runtime, world, *rates),
            one_graph=not has_callers_code,
            muon_scale=muon_scale,
            decays_vectors=not (schedule.as_simgcd and phase.sampler.novel_rows),
        )

    def fit(self, phase: Phase, run: RunFolder) -> Tensor:
        """Run the phase from its checkpoint to its end. Returns each head's loss in the last epoch."""
        step = self.build_step(phase)
        if self.extensions.are_used and phase.sampler.novel_rows:
            phase = replace(phase, sampler=replace(phase.sampler, tells_rows=True))

        def renew(epoch: int) -> Seen:
            seen = renew_targets(*self._stored_parts(step), phase, epoch, run)
            step.learner.train()
            return seen

        losses = fit(phase, step, self.feed, run, self.config, self.machine.world, renew)
        if phase.head_epochs:
            fit_heads(self._stored_parts(step)[0], renew(phase.epochs), phase, self.machine.world, run)
        return losses

    def _stored_parts(self, step: Step) -> tuple[StoredDiscovery, LiveFeatures]:
        objective = step.learner.objective
        assert isinstance(objective, StoredDiscovery) and isinstance(self.feed, ImageFeed)
        return objective, self.feed.source
