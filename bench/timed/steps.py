"""A preset's discovery step at batch 256 on random inputs, ours and the official-style one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bench.baselines.baseline import BaselineHeads
from bench.null_gpu import has_no_values
from comex_fast import preset
from comex_fast.config import Config
from comex_fast.encoders.from_scratch import deepnet, resnet18
from comex_fast.encoders.ops import EncoderOps
from comex_fast.machine.runtime import Runtime
from comex_fast.machine.world import World
from comex_fast.methods.batch import Rows
from comex_fast.methods.comex import ComEx
from comex_fast.methods.experts import Experts
from comex_fast.methods.method import Setup
from comex_fast.methods.ops import Ops
from comex_fast.methods.pretraining import Pretraining
from comex_fast.methods.stored.method import StoredTargets
from comex_fast.settings import fast_recipe
from comex_fast.training.embedder import Embedder
from comex_fast.training.kernel_check import choose_backends, encoder_faults
from comex_fast.training.op_calls import encoder_calls, random_views
from comex_fast.training.optimisers import Rates
from comex_fast.training.step import Step
from comex_kernels import Backend

ROWS, BASE_ROWS, DIM = 256, 128, 512
_RATE, _MOMENTUM, _DECAY = 0.01, 0.9, 1.5e-4
_IMAGES, _NOVEL_IMAGES, _SIDE = 1_170_000, 39_000, 375
_FAST_SHAPES = fast_recipe.shapes(fast_recipe.default_budget(_IMAGES, _SIDE), _SIDE)
FAST_SIZE = _FAST_SHAPES["image_size"]
FAST = preset("imagenet-a", recipe="fast").with_settings(**_FAST_SHAPES | {"batch_size": ROWS})
FAST = FAST.with_settings(
    view_size=fast_recipe.view_size(FAST_SIZE), base_share=fast_recipe.base_share(1 - _NOVEL_IMAGES / _IMAGES)
)


def baseline_heads(config: Config, device: torch.device) -> tuple[BaselineHeads, Tensor]:
    heads, base = BaselineHeads(DIM, config).to(device), config.data.classes.base
    for queue in (heads.queue, heads.queue_over):
        queue.feats.normal_(std=queue.feats.shape[-1] ** -0.5)  # Full, as it is from a run's fourth step on.
        queue.targets.uniform_(0, 2 / queue.targets.shape[-1])
    labels = torch.cat([torch.randint(base, (BASE_ROWS,)), torch.full((ROWS - BASE_ROWS,), base)])
    return heads, labels[torch.randperm(ROWS)].to(device)


def our_heads(config: Config, runtime: Runtime) -> tuple[ComEx, Rows]:
    classes = config.data.classes
    method = ComEx(Setup(config, Experts(DIM, *classes, config.architecture), Ops.on(runtime.backend)))
    method.prepare_trial()
    labels = torch.randint(classes.base, (BASE_ROWS,)).to(runtime.device)
    return method.to(runtime.device), Rows.unplaced(labels, ROWS - BASE_ROWS)


def baseline_step(config: Config, runtime: Runtime) -> Callable[[], None]:
    """Its images come augmented and normalised. Ours are uint8 crops, and our step includes the colour stage.

    On a card its mixed precision is fp16, as the official code's is. In bf16, cuDNN leaves the norms to torch.
    """
    if runtime.device.type == "cuda" and runtime.precision != "fp32":
        runtime = replace(runtime, precision="fp16")
    device, size = runtime.device, config.preprocessing.image_size
    (heads, labels), encoder = baseline_heads(config, device), resnet18(config.preprocessing).to(device)
    views = torch.randn(2, ROWS, 3, size, size, device=device)
    optimiser = torch.optim.SGD([*encoder.parameters(), *heads.parameters()], _RATE, _MOMENTUM, weight_decay=_DECAY)
    scaler = torch.amp.GradScaler(device.type, enabled=runtime.precision == "fp16")

    def call() -> None:
        heads.normalise_prototypes()
        with runtime.autocast():
            loss = heads([encoder(view) for view in views], labels)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()

    return call


def our_step(
    config: Config, runtime: Runtime, world: World | None = None, **replaced: Backend
) -> tuple[Step, list[Tensor]]:
    """The step and a batch for it. `replaced` names encoder ops that take another backend than the runtime's."""
    world, (method, rows) = world or World(), our_heads(config, runtime)
    embedder = Embedder(resnet18(config.preprocessing).channels_last(), [config.augmentation])
    step = Step(
        embedder.use(EncoderOps.on(runtime.backend, **replaced)), method, runtime, world, Rates(config.schedule, _DECAY)
    )
    step.learning_rate.fill_(_RATE)
    views = random_views(config.augmentation, config.preprocessing.image_size, ROWS // world.size, runtime.device)
    return step, [*rows, *views]


def fast_step(runtime: Runtime, *, is_discovery: bool) -> tuple[Step, list[Tensor]]:
    """A step of imagenet-a's fast recipe, and a batch for it."""
    encoder = deepnet(FAST.preprocessing, FAST.architecture.width).channels_last()
    experts = Experts(encoder.dim, *FAST.data.classes, FAST.architecture)
    setup = Setup(FAST, experts, Ops.on(runtime.backend), novel_images=_NOVEL_IMAGES)
    method, recipe = (
        (StoredTargets, FAST.augmentation) if is_discovery else (Pretraining, FAST.augmentation.in_pretraining())
    )
    embedder = Embedder(encoder, [recipe]).use(EncoderOps.on(runtime.backend))
    step = Step(embedder, method(setup), runtime, World(), Rates(FAST.schedule, _DECAY))
    step.learning_rate.fill_(_RATE)
    base_rows = round(ROWS * (FAST.schedule.base_share or 1)) if is_discovery else ROWS
    rows = Rows.unplaced(torch.randint(experts.num_base, (base_rows,)).to(runtime.device), ROWS - base_rows)
    return step, [*rows, *random_views(recipe, FAST.view_size, ROWS, runtime.device)]


def auto_step(config: Config, runtime: Runtime) -> tuple[Step, list[Tensor], dict[str, Any]]:
    """`our_step` with the encoder ops that a run would choose on this card, and the grounds for that choice."""
    encoder = resnet18(config.preprocessing).channels_last().to(runtime.device)
    calls = encoder_calls(encoder, config.augmentation, ROWS, runtime)
    faults = {} if has_no_values() else encoder_faults(calls, config.cache_folder)
    return *our_step(config, runtime, None, **choose_backends(faults, "auto")), {"kernel_faults": faults}
