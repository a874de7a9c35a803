"""Decides, before a phase runs, which ops leave Triton: those that fail their check, and those that torch beats."""

from dataclasses import dataclass, field
from typing import Self

import torch

from comex_fast.config import Config
from comex_fast.machine.process import Machine
from comex_fast.method.model import ModelWithHeads
from comex_fast.ops import Ops
from comex_fast.training.kernel_check import choose_backends, encoder_faults, objective_faults
from comex_fast.training.kernel_race import race, slower_ops
from comex_fast.training.op_calls import Calls, encoder_calls, objective_calls
from comex_fast.training.phases import Phase
from comex_kernels import Backend


@dataclass(frozen=True)
class KernelChoice:
    replaced: dict[str, Backend] = field(default_factory=dict)
    milliseconds: dict[str, dict[str, float]] = field(default_factory=dict)
    """On each backend, for the ops that `auto` has timed."""

    def __or__(self, other: Self) -> Self:
        return type(self)(self.replaced | other.replaced, self.milliseconds | other.milliseconds)


def choose_objective_kernels(model: ModelWithHeads, phase: Phase, config: Config, machine: Machine) -> KernelChoice:
    """Try the objective's kernels at this phase's shapes, and replace or refuse those that fail."""
    runtime, experts, rng = machine.runtime, model.experts, torch.Generator().manual_seed(0)
    if runtime.backend != "triton":
        return KernelChoice()
    shape = phase.views, phase.batch_rows, model.encoder.dim
    features = torch.randn(shape, generator=rng).to(runtime.device)
    if not config.architecture.frozen_views:
        features = features.to(runtime.dtype)
    labels = torch.randint(experts.num_base, (phase.labelled_rows,), generator=rng).to(runtime.device)
    labels[phase.sampler.base_rows :] = 0
    objective = phase.objective(experts, config.objective, Ops.on("torch"))
    calls = objective_calls(objective, features, labels, runtime)
    return _choose(calls, objective_faults(calls), config, machine)


def choose_encoder_kernels(model: ModelWithHeads, phase: Phase, config: Config, machine: Machine) -> KernelChoice:
    """Check the encoder's kernels likewise."""
    runtime, world = machine
    if runtime.backend != "triton" or config.architecture.frozen_views:
        return KernelChoice()
    calls = encoder_calls(model.encoder, config.augmentation, phase.batch_rows // world.size, runtime)
    return _choose(calls, encoder_faults(calls), config, machine)


def _choose(calls: Calls, faults: dict[str, str], config: Config, machine: Machine) -> KernelChoice:
    """Under `auto`, keep only the working kernels that beat torch on this card."""
    runtime, world = machine
    replaced = _replacements(faults, config, machine)
    if config.execution.backend != "auto" or runtime.device.type != "cuda":
        return KernelChoice(replaced)
    working = {name: calls[name] for name in calls if name not in replaced}
    milliseconds = world.gather(race(working, runtime))[0]  # All ranks follow the first.
    return KernelChoice(replaced | slower_ops(milliseconds), milliseconds)


def _replacements(own_faults: dict[str, str], config: Config, machine: Machine) -> dict[str, Backend]:
    replaced: dict[str, Backend] = {}
    for faults in machine.world.gather(own_faults):
        replaced |= choose_backends(faults, config.execution.backend)
    return replaced
