"""The values that settings may take, checked before any work starts."""

import math
from dataclasses import fields
from typing import Literal, get_args, get_origin

from comex_fast.config import Config, flag
from comex_fast.errors import InputError

RESIDENT_SIZE = 64
"""Data sets with images up to this size live on the device whole."""
MAX_CLASSES = 100_000
MAX_QUEUE_SIZE = 1_000_000
MAX_IMAGE_SIZE = 2048

_TINY = 1e-9
_RANGES: dict[tuple[float, float], str] = {
    (0, 1): "pad_prob flip_prob jitter_prob grey_prob blur_prob solarise_prob equalise_prob small_probs "
    "queue_alpha momentum hw_decoder_load",
    (_TINY, 1): "centre_crop min_area small_area base_share",
    (0, math.inf): "pad rotate jitter noise small_crops frozen_views reg_weight batch_expert_weight pretrain_epochs "
    "epochs warmup_epochs min_lr pretrain_weight_decay weight_decay cache_gb checkpoint_minutes "
    "inter_class_weight intra_class_weight neighbours",
    (_TINY, math.inf): "std temperature sinkhorn_epsilon sharp base_lr",
    (1, math.inf): "train_per_class test_per_class hidden_dim proj_dim num_heads overcluster_factor sinkhorn_iters "
    "workers prefetch log_every",
    (2, math.inf): "batch_size",
    (0, 2**32 - 1): "seed",
    (0, MAX_QUEUE_SIZE): "queue_size",
    (1, MAX_CLASSES): "num_base_classes num_novel_classes",
    (4, MAX_IMAGE_SIZE): "image_size small_size start_size",
}


def check(config: Config) -> None:
    """Raise an InputError that names the first impossible setting."""
    settings = config.settings()
    for (low, high), names in _RANGES.items():
        for name in names.split():
            values = settings[name] if isinstance(settings[name], tuple) else (settings[name],)
            if not all(value is None or (low <= value <= high and math.isfinite(value)) for value in values):
                floor = "above 0" if low == _TINY else f"at least {low}"
                ceiling = "" if high == math.inf else f" and at most {high:,}"
                raise InputError(f"{flag(name)} must be {floor}{ceiling}, not {settings[name]}")
    for group in config.groups().values():
        for field in fields(group):
            if get_origin(field.type) is Literal and settings[field.name] not in get_args(field.type):
                choices = ", ".join(get_args(field.type))
                raise InputError(f"{flag(field.name)} must be one of {choices}, not {settings[field.name]!r}")

    augmentation, architecture, size = config.augmentation, config.architecture, config.preprocessing.image_size
    conflicts = {
        "--no-class-experts and --no-batch-experts leave nothing to train": not (
            architecture.class_experts or architecture.batch_experts
        ),
        f"--pad-prob and --rotate need --image-size {RESIDENT_SIZE} or less; set them to 0": (
            size > RESIDENT_SIZE and (augmentation.pad_prob or augmentation.rotate)
        ),
        "--inter-class-weight and --intra-class-weight need the class experts": not architecture.class_experts
        and (config.objective.inter_class_weight or config.objective.intra_class_weight),
        "--whiten and --neighbours need --frozen-views; use --no-whiten --neighbours 0": not architecture.frozen_views
        and (architecture.whiten or config.objective.neighbours),
        "the hue of --jitter must be at most 0.5": augmentation.jitter[3] > 0.5,
        "--small-area must give the smaller area first": augmentation.small_area[0] > augmentation.small_area[1],
        "--start-size must not exceed --image-size": (config.schedule.start_size or 0) > size,
        "--frozen-views must be 0, or at least the 2 views of a step": architecture.frozen_views == 1,
        "--small-crops and --start-size need an encoder that trains, so --frozen-views 0": (
            architecture.frozen_views and (augmentation.small_crops or config.schedule.start_size)
        ),
        "convnet takes one image size, so no --small-crops or --start-size": (
            architecture.encoder == "convnet" and (augmentation.small_crops or config.schedule.start_size)
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise InputError(message)
