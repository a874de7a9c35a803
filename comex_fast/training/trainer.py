"""The parts that train, handed over ready. They hold no novel label and no test label."""

from dataclasses import dataclass, field

from torch import Tensor

from comex_fast.config import Config
from comex_fast.encoders.own_module import OwnEncoder
from comex_fast.machine.process import Machine, seed_torch
from comex_fast.method.model import Model
from comex_fast.method.objective import Discovery, ExtraLoss
from comex_fast.ops import EncoderOps, Ops
from comex_fast.runs.folder import RunFolder
from comex_fast.training.embedder import Embedder
from comex_fast.training.feeds import Feed
from comex_fast.training.kernel_choice import KernelChoice
from comex_fast.training.loop import fit
from comex_fast.training.phases import Phase
from comex_fast.training.step import Step


@dataclass(frozen=True)
class Trainer:
    config: Config
    machine: Machine
    model: Model
    feed: Feed
    kernels: KernelChoice = field(default_factory=KernelChoice)
    extra_loss: ExtraLoss | None = None

    def build_step(self, phase: Phase) -> Step:
        (runtime, world), embedder, replaced = self.machine, self.feed.embedder, self.kernels.replaced
        if isinstance(embedder, Embedder):
            embedder.use(EncoderOps.on(runtime.backend, **replaced))
        ops = Ops.on(runtime.backend, **replaced)
        objective = phase.objective(self.model.experts, self.config.objective, ops, phase.sampler.steps_per_epoch)
        if isinstance(objective, Discovery):
            objective.extra_loss = self.extra_loss
        seed_torch(self.config.schedule.seed, runtime.device)  # The same noise, whether or not a phase ran just now.
        rates = phase.schedule.momentum, phase.weight_decay, phase.schedule.encoder_lr_scale
        has_callers_code = self.extra_loss is not None or isinstance(self.model.encoder, OwnEncoder)
        schedule = phase.schedule
        muon_scale = schedule.muon_lr / schedule.base_lr if schedule.optimiser == "muon" else None
        return Step(embedder, objective, runtime, world, *rates, one_graph=not has_callers_code, muon_scale=muon_scale)

    def fit(self, phase: Phase, run: RunFolder) -> Tensor:
        """Run the phase from its checkpoint to its end. Returns each head's loss in the last epoch."""
        return fit(phase, self.build_step(phase), self.feed, run, self.config, self.machine.world)
