"""Counts a run's arithmetic with torch's FLOP counter, where a multiply-add is two.

The steps are counted on copies, once for each shape, so that counting neither slows nor changes training.
"""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from comex_fast.config import Config
from comex_fast.discovery import whole_set
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.last_block import LastBlock
from comex_fast.method.model import Model, ModelWithHeads
from comex_fast.ops import EncoderOps, Ops
from comex_fast.training.embedder import Embedder
from comex_fast.training.muon import muon_weights, orthogonalised
from comex_fast.training.phases import Phase

_IMAGES = 2  # A batch norm needs two.


def count(work: Callable[[], object]) -> int:
    # The counter does not know every device's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def of_phase(phase: Phase, model: ModelWithHeads, config: Config) -> int:
    """Forward and backward through the encoder and the experts, and the optimiser, in all of its steps."""
    if not phase.epochs:
        return 0
    augmentation, rows = phase.augmentation, phase.batch_rows
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        each_step = _of_objective(phase, model, config)
        if config.architecture.frozen_views:
            return each_step * phase.steps
        if config.architecture.token_views:
            return (each_step + phase.views * rows * _of_last_block(model, config)) * phase.steps
        if config.schedule.optimiser == "muon":
            weights = [torch.empty_like(weight, device="meta") for weight in muon_weights(model.encoder)]
            each_step += count(lambda: [orthogonalised(weight.flatten(1)[None]) for weight in weights])
        views = Counter(size for size in map(phase.image_size, range(phase.epochs)) for _ in range(augmentation.views))
        views[augmentation.small_size] += augmentation.small_crops * phase.epochs
        each_epoch = sum(times * of_image(model.encoder, size, trains=True) for size, times in (+views).items())
    return each_step * phase.steps + each_epoch * rows * phase.sampler.steps_per_epoch


def of_renewals(phase: Phase, model: ModelWithHeads) -> int:
    """All that stored targets will take. A run counts them as they come."""
    renewals = sum(map(phase.renews_targets, range(phase.epochs))) + bool(phase.head_epochs)
    return renewals and renewals * of_renewal(phase, model.encoder, model.experts.clusters)


def of_renewal(phase: Phase, encoder: Encoder, clusters: tuple[int, ...]) -> int:
    """The passes over each image and its mirror, the two searches for neighbours, and the products of k-means."""
    novel = len(phase.sampler.task.novel)
    passes = 2 * (phase.summarised_base_images + novel) * of_image(encoder, phase.full_size, trains=False)
    return passes + 4 * novel * whole_set.AXES * (novel + whole_set.LATER_ROUNDS * sum(clusters))


def of_image(encoder: Encoder, size: int, *, trains: bool) -> int:
    """One image's pass through the encoder, and back if it `trains`."""
    own = Embedder(copy.deepcopy(encoder), []).use(EncoderOps.on("torch")).encoder.train(trains)
    device = next(chain(own.parameters(), own.buffers()), torch.empty(0)).device
    images = torch.zeros(_IMAGES, 3, size, size, device=device).contiguous(memory_format=torch.channels_last)

    def work() -> None:
        features = own(images)
        if features.requires_grad:
            features.sum().backward()

    with nullcontext() if trains else torch.no_grad():
        return count(work) // _IMAGES


def _of_last_block(model: Model, config: Config) -> int:
    """One view's way through it from its tokens, and back."""
    encoder, size = copy.deepcopy(model.encoder), config.preprocessing.image_size
    block = LastBlock(encoder, config.architecture.encoder)
    with torch.no_grad():
        tokens = block.tokens(encoder.network, torch.zeros(1, 3, size, size, device=model.device))
    return count(lambda: block(tokens, torch.zeros(1, dtype=torch.long, device=model.device)).sum().backward())


def _of_objective(phase: Phase, model: ModelWithHeads, config: Config) -> int:
    experts, device = copy.deepcopy(model.experts).requires_grad_().train(), model.device
    objective = phase.objective(experts, config.objective, Ops.on("torch")).to(device)
    shape = phase.views, phase.batch_rows, model.encoder.dim
    features = torch.randn(shape, device=device, requires_grad=not config.architecture.frozen_views)
    labels = torch.zeros(phase.labelled_rows, dtype=torch.long, device=device)
    return count(lambda: objective(model.whitening(features), labels).loss.backward())
