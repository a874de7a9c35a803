"""A phase's arithmetic. The steps are counted on copies, so that counting neither slows nor changes training."""

import copy
from collections import Counter

import torch

from comex_fast.config import Config
from comex_fast.encoders.last_block import LastBlock
from comex_fast.machine.flop import count_flop
from comex_fast.methods.model import Model, ModelWithHeads
from comex_fast.methods.ops import Ops
from comex_fast.training.muon import muon_flop, muon_weights
from comex_fast.training.op_calls import method_trial
from comex_fast.training.phases import Phase


def of_phase(phase: Phase, model: ModelWithHeads, config: Config) -> int:
    """Forward and backward through the encoder and the experts, and the optimiser, in all of its steps."""
    if not phase.epochs:
        return 0
    augmentation, rows = phase.augmentation, phase.batch_rows
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        each_step = _of_method(phase, model, config)
        if config.architecture.frozen_views:
            return each_step * phase.steps
        if config.architecture.token_views:
            return (each_step + phase.views * rows * _of_last_block(model, config)) * phase.steps
        if config.schedule.optimiser == "muon":
            each_step += muon_flop(muon_weights(model.encoder))
        views = Counter(size for size in map(phase.image_size, range(phase.epochs)) for _ in range(augmentation.views))
        views[augmentation.small_size] += augmentation.small_crops * phase.epochs
        each_epoch = sum(times * model.encoder.image_flop(size, trains=True) for size, times in (+views).items())
    return each_step * phase.steps + each_epoch * rows * phase.sampler.steps_per_epoch


def of_round(phase: Phase, model: ModelWithHeads, config: Config) -> int:
    """What the method does before each round."""
    return method_trial(phase, model, config, Ops.on("torch"))[0].round_flop(phase.sampler, model.encoder.image_flop())


def _of_last_block(model: Model, config: Config) -> int:
    """One view's way through it from its tokens, and back."""
    encoder, size = copy.deepcopy(model.encoder), config.preprocessing.image_size
    block = LastBlock(encoder, config.architecture.encoder)
    with torch.no_grad():
        tokens = block.tokens(encoder.network, torch.zeros(1, 3, size, size, device=model.device))
    return count_flop(lambda: block(tokens, torch.zeros(1, dtype=torch.long, device=model.device)).sum().backward())


def _of_method(phase: Phase, model: ModelWithHeads, config: Config) -> int:
    method, (features, *rest) = method_trial(phase, model, config, Ops.on("torch"))
    features.requires_grad_(not config.architecture.frozen_views)
    return count_flop(lambda: method(model.whitening(features), *rest).loss.backward())
