"""Decides, before a phase runs, which ops leave Triton: those that fail their check. No clock has a say."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Self

import torch

from comex_fast.config import Config
from comex_fast.machine.process import Machine
from comex_fast.method.model import ModelWithHeads
from comex_fast.ops import Ops
from comex_fast.training.kernel_check import choose_backends, encoder_faults, objective_faults
from comex_fast.training.op_calls import Call, encoder_calls, objective_calls
from comex_fast.training.phases import Phase
from comex_fast.training.token_feed import TokenFeed
from comex_kernels import Backend


@dataclass(frozen=True)
class KernelChoice:
    replaced: dict[str, dict[str, Backend]] = field(default_factory=dict)
    """By the phase's name and then by the op's. A kernel that fails at one phase's shapes may work at the next."""

    def __or__(self, other: Self) -> Self:
        first, second = self.replaced, other.replaced
        return type(self)({phase: first.get(phase, {}) | second.get(phase, {}) for phase in first | second})

    @property
    def replaced_anywhere(self) -> list[str]:
        return sorted({name for names in self.replaced.values() for name in names})


def choose_objective_kernels(model: ModelWithHeads, phase: Phase, config: Config, machine: Machine) -> KernelChoice:
    """Try the objective's kernels at this phase's shapes, and replace or refuse those that fail."""
    runtime, experts, rng = machine.runtime, model.experts, torch.Generator().manual_seed(0)
    if runtime.backend != "triton" or not phase.epochs:
        return KernelChoice()
    shape = phase.views, phase.batch_rows, model.encoder.dim
    features = torch.randn(shape, generator=rng).to(runtime.device)
    if config.trains_on_images:
        features = features.to(runtime.dtype)
    labels = torch.randint(experts.num_base, (phase.labelled_rows,), generator=rng).to(runtime.device)
    labels[phase.sampler.base_rows :] = 0
    objective = phase.objective(experts, config.objective, Ops.on("torch"))
    calls = objective_calls(objective, features, labels, runtime)
    return _choose([phase], objective_faults(calls, config.cache_folder), config, machine)


def choose_encoder_kernels(
    model: ModelWithHeads, phases: list[Phase], config: Config, machine: Machine
) -> KernelChoice:
    """Check the encoder's kernels likewise, at each image size of each phase. Phases that are alike share a trial."""
    (runtime, world), choice, alike = machine, KernelChoice(), defaultdict(list)
    if runtime.backend != "triton" or not config.trains_on_images:
        return choice
    for phase in (phase for phase in phases if phase.epochs):
        sizes = tuple(dict.fromkeys(map(phase.image_size, range(phase.epochs))))
        alike[phase.augmentation, phase.batch_rows // world.size, sizes].append(phase)
    for (recipe, rows, sizes), own in alike.items():
        calls = encoder_calls(model.encoder, recipe, rows, runtime, sizes)
        choice |= _choose(own, encoder_faults(calls, config.cache_folder), config, machine)
    return choice


def choose_attention_kernel(feed: TokenFeed, phase: Phase, config: Config, machine: Machine) -> KernelChoice:
    """On a batch of the run's own tokens."""
    if machine.runtime.backend != "triton" or not phase.epochs:
        return KernelChoice()
    count, device = phase.views * phase.batch_rows // machine.world.size, machine.runtime.device
    tokens = feed.mapped[:count].to(device)[:, :-1]
    queries = torch.randn(count, feed.block.heads, tokens.shape[2], generator=torch.Generator().manual_seed(0))
    arguments = (
        (queries.to(device) / tokens.shape[2] ** 0.5).requires_grad_(),
        tokens,
        torch.arange(count, device=device) % len(tokens),
    )
    calls = {"class_attention": [Call("class_attention", arguments, {})]}
    return _choose([phase], objective_faults(calls, config.cache_folder), config, machine)


def _choose(phases: list[Phase], own_faults: dict[str, str], config: Config, machine: Machine) -> KernelChoice:
    """A kernel that fails on one rank is replaced on all."""
    replaced: dict[str, Backend] = {}
    for faults in machine.world.gather(own_faults):
        replaced |= choose_backends(faults, config.execution.backend)
    return KernelChoice({phase.name: replaced for phase in phases})
