"""Decides, before a phase runs, which ops leave Triton: those that fail their check. No clock has a say."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch

from comex_fast.config import Config
from comex_fast.machine.process import Machine
from comex_fast.methods.model import ModelWithHeads
from comex_fast.methods.ops import Ops
from comex_fast.training.kernel_check import choose_backends, encoder_faults, method_faults
from comex_fast.training.op_calls import Call, encoder_calls, method_calls, method_trial
from comex_fast.training.phases import Phase
from comex_fast.training.token_feed import TokenFeed
from comex_kernels import Backend

Check = tuple[Phase, Callable[[], dict[str, str]]]
"""It gives the faults of some of a phase's kernels."""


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


def begin(checks: Sequence[Check], config: Config, machine: Machine) -> Callable[[], KernelChoice]:
    """On a card the checks start at once, beside whatever the caller does until it asks for the choice."""
    results = [check for _, check in checks]
    if (device := machine.runtime.device).type == "cuda":
        pool = ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,))
        results = [pool.submit(check).result for check in results]
        pool.shutdown(wait=False)

    def choice() -> KernelChoice:
        """A kernel that fails on one rank is replaced on all."""
        chosen = KernelChoice()
        for (phase, _), result in zip(checks, results, strict=True):
            for faults in machine.world.gather(result()):
                chosen |= KernelChoice({phase.name: choose_backends(faults, config.execution.backend)})
        return chosen

    return choice


def method_checks(model: ModelWithHeads, phase: Phase, config: Config, machine: Machine) -> list[Check]:
    runtime = machine.runtime
    if runtime.backend != "triton" or not phase.epochs:
        return []
    method, (features, *rest) = method_trial(phase, model, config, Ops.on("torch"))
    calls = method_calls(method, runtime, features.to(runtime.dtype) if config.trains_on_images else features, *rest)
    return [(phase, partial(method_faults, calls, config.cache_folder))]


def encoder_checks(model: ModelWithHeads, phase: Phase, config: Config, machine: Machine) -> list[Check]:
    """At each of the phase's image sizes."""
    runtime, world = machine
    if runtime.backend != "triton" or not phase.epochs or not config.trains_on_images:
        return []
    sizes = tuple(dict.fromkeys(map(phase.image_size, range(phase.epochs))))
    calls = encoder_calls(model.encoder, phase.augmentation, phase.batch_rows // world.size, runtime, sizes)
    return [(phase, partial(encoder_faults, calls, config.cache_folder))]


def attention_checks(feed: TokenFeed, phase: Phase, config: Config, machine: Machine) -> list[Check]:
    """On a batch of the run's own tokens."""
    if machine.runtime.backend != "triton" or not phase.epochs:
        return []
    count, device = phase.views * phase.batch_rows // machine.world.size, machine.runtime.device
    tokens = feed.mapped[:count].to(device)[:, :-1]
    queries = torch.randn(count, feed.block.heads, tokens.shape[2], generator=torch.Generator().manual_seed(0))
    queries = (queries.to(device) / tokens.shape[2] ** 0.5).requires_grad_()
    call = Call("class_attention", (queries, tokens, torch.arange(count, device=device) % len(tokens)), {})
    return [(phase, partial(method_faults, {call.name: [call]}, config.cache_folder))]
