"""The values that settings may take, checked before any work starts."""

import math
from dataclasses import fields
from numbers import Real
from typing import Literal, get_args, get_origin

from comex_fast.config import RESIDENT_SIZE, Config, flag
from comex_fast.errors import InputError

MAX_CLASSES = 100_000
MAX_QUEUE_SIZE = 1_000_000
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 4, 2048
MAX_PIXELS = 400_000_000
"""A larger picture is skipped by its header. This is twice the largest phone sensor."""

FROM_SCRATCH_NAMES = ("resnet18", "deepnet", "poolnet", "smallnet", "slimnet", "convnet")
_TINY = 1e-9
_RANGES: dict[tuple[float, float], str] = {
    (0, 1): "pad_prob flip_prob jitter_prob grey_prob blur_prob solarise_prob equalise_prob small_probs "
    "queue_alpha momentum hw_decoder_load cutout label_smoothing",
    (0, 0.9): "held_out warmup_share",
    (_TINY, 1): "centre_crop min_area pretrain_min_area small_area base_share labelled_share",
    (0, math.inf): "pad rotate jitter noise reg_weight batch_expert_weight pretrain_epochs "
    "epochs warmup_epochs min_lr pretrain_weight_decay weight_decay cache_gb checkpoint_minutes "
    "target_epochs head_epochs entropy_weight",
    (_TINY, math.inf): "std temperature sinkhorn_epsilon sharp base_lr muon_lr encoder_lr_scale token_gb "
    "discovery_muon_share",
    (1, math.inf): "train_per_class test_per_class log_every tune_blocks",
    (1, 65_536): "hidden_dim proj_dim",
    (1, 2048): "width",
    (_TINY, 100_000): "budget",
    (1, 1000): "num_heads overcluster_factor sinkhorn_iters workers prefetch",
    (0, 1000): "small_crops frozen_views token_views halved_rounds",
    (1, 2): "views",
    (2, math.inf): "batch_size",
    (-1000, 1000): "mean",
    (0, 2**32 - 1): "seed",
    (0, MAX_QUEUE_SIZE): "queue_size",
    (1, MAX_CLASSES): "num_base_classes num_novel_classes",
    (MIN_IMAGE_SIZE, MAX_IMAGE_SIZE): "image_size small_size start_size",
}


def check(config: Config) -> None:
    """Raise an InputError that names the first impossible setting."""
    settings = config.settings()
    for (low, high), names in _RANGES.items():
        for name in names.split():
            values = settings[name] if isinstance(settings[name], tuple) else (settings[name],)
            if name in ("num_novel_classes", "budget") and values == ("auto",):
                continue
            if not all(value is None or _is_between(value, low, high) for value in values):
                floor = "above 0" if low == _TINY else f"at least {low:,}"
                ceiling = "" if high == math.inf else f" and at most {high:,}"
                raise InputError(f"{flag(name)} must be {floor}{ceiling}, not {settings[name]}")
    for name, value in settings.items():
        if isinstance(value, str) and "\0" in value:
            raise InputError(f"{flag(name)} holds a NUL character")
    for group in config.groups().values():
        for field in fields(group):
            if get_origin(field.type) is Literal and settings[field.name] not in get_args(field.type):
                choices = ", ".join(get_args(field.type))
                raise InputError(f"{flag(field.name)} must be one of {choices}, not {settings[field.name]!r}")

    augmentation, architecture, size = config.augmentation, config.architecture, config.preprocessing.image_size
    data, objective = config.data, config.objective
    conflicts = {
        "--labelled and --unlabelled must be given together": bool(data.labelled) != bool(data.unlabelled),
        "give either --data-dir, or --labelled and --unlabelled": data.labelled and data.data_dir,
        "--truth needs --labelled and --unlabelled": data.truth and not data.labelled,
        "--num-base-classes may be None only with --labelled": data.num_base_classes is None and not data.labelled,
        "--base-classes names a class twice": len(set(data.base_classes)) < len(data.base_classes),
        "--num-base-classes must be the number of --base-classes": (
            data.base_classes and data.num_base_classes not in (None, len(data.base_classes))
        ),
        "--views 1 needs --target-epochs": augmentation.views == 1 and not objective.target_epochs,
        "--target-epochs needs an encoder that trains, so no --frozen-views or --token-views": (
            objective.target_epochs and not config.trains_on_images
        ),
        "--budget needs --recipe fast": config.schedule.budget is not None and config.recipe != "fast",
        "--budget plans rounds of stored targets, so --target-epochs 0 needs --budget None": (
            config.schedule.budget is not None and not objective.target_epochs
        ),
        "--tune-blocks and --encoder-lr-scale need an encoder that trains; add --recipe last-blocks": (
            architecture.frozen_views and (architecture.tune_blocks or config.schedule.encoder_lr_scale != 1)
        ),
        "--no-class-experts and --no-batch-experts leave nothing to train": not (
            architecture.class_experts or architecture.batch_experts
        ),
        f"--pad-prob and --rotate need --image-size {RESIDENT_SIZE} or less, without --treat-as-large; set them to 0": (
            not config.preprocessing.is_small and (augmentation.pad_prob or augmentation.rotate)
        ),
        "--whiten needs --frozen-views; use --no-whiten": architecture.whiten and config.trains_on_images,
        "--token-views trains the last block, so it takes no --frozen-views, --tune-blocks or --pretrained": (
            architecture.token_views
            and (architecture.frozen_views or architecture.tune_blocks or architecture.pretrained)
        ),
        "--method simgcd has one head of class experts and two views, and takes no --target-epochs": (
            config.method == "simgcd"
            and (
                architecture.num_heads > 1
                or architecture.batch_experts
                or objective.target_epochs
                or augmentation.small_crops
            )
        ),
        "--optimiser muon needs an encoder that trains from scratch; use --optimiser sgd": (
            config.schedule.optimiser == "muon"
            and (architecture.encoder not in FROM_SCRATCH_NAMES or architecture.frozen_views)
        ),
        "--whiten-patches needs smallnet or slimnet, in training; use --no-whiten-patches": (
            architecture.whiten_patches
            and (architecture.encoder not in ("smallnet", "slimnet") or architecture.frozen_views)
        ),
        "the hue of --jitter must be at most 0.5": augmentation.jitter[3] > 0.5,
        "--small-area must give the smaller area first": augmentation.small_area[0] > augmentation.small_area[1],
        "--start-size must not exceed --image-size": (config.schedule.start_size or 0) > size,
        "--small-crops and --start-size need an encoder that trains, so --frozen-views 0": (
            not config.trains_on_images and (augmentation.small_crops or config.schedule.start_size)
        ),
        "convnet takes one image size, so no --small-crops or --start-size": (
            architecture.encoder == "convnet" and (augmentation.small_crops or config.schedule.start_size)
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise InputError(message)


def _is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and low <= float(value) <= high and math.isfinite(value)
