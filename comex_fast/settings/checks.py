"""Finds, before any work starts, the settings that are impossible and those that would change nothing."""

import math
from dataclasses import fields
from numbers import Real
from typing import Annotated, Any, Literal, get_args, get_origin

from annotated_types import Interval

from comex_fast.config import Config
from comex_fast.errors import InputError
from comex_fast.methods import catalogue
from comex_fast.settings.groups import MODULE, RESIDENT_SIZE, flag

_OF_HEADS = "hidden_dim proj_dim num_heads overcluster_factor class_experts batch_experts"
_OF_STEPS = "compile cuda_graph checkpoint_minutes log_every tensorboard wandb profile score_rounds"


def check(config: Config) -> None:
    """Raise an InputError that names the first impossible setting."""
    values = config.values()
    for field in (field for group in config.groups().values() for field in fields(group)):
        value = values[field.name]
        if wanted := _lacking(value, field.type):
            raise InputError(f"{flag(field.name)} must be {wanted}, not {value!r}")
        if isinstance(value, str) and "\0" in value:
            raise InputError(f"{flag(field.name)} holds a NUL character")
    for message, applies in (catalogue.conflicts(config.method, values) | _conflicts(config)).items():
        if applies:
            raise InputError(message)


def _lacking(value: Any, kind: Any) -> str | None:
    """What a value of this annotated type must be, unless it is."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return None if value in parts else f"one of {', '.join(parts)}"
    if origin is Annotated:
        bounds = [part for part in parts if isinstance(part, Interval)]
        return _outside(value, bounds[0]) if bounds else _lacking(value, parts[0])
    if origin is tuple and ... not in parts:
        fits = isinstance(value, tuple) and len(value) == len(parts)
        return next(filter(None, map(_lacking, value, parts)), None) if fits else f"{len(parts)} numbers"
    if origin is tuple or not parts:
        return "None" if kind is type(None) and value is not None else None
    wishes = [_lacking(value, part) for part in parts]  # A union's.
    return wishes[0] if all(wishes) else None


def _outside(value: Any, bounds: Any) -> str | None:
    low, high = bounds.gt if bounds.ge is None else bounds.ge, math.inf if bounds.le is None else bounds.le
    if isinstance(value, Real) and math.isfinite(value) and low <= value <= high and value != bounds.gt:
        return None
    return f"{'above' if bounds.ge is None else 'at least'} {low:,}" + f" and at most {high:,}" * (high < math.inf)


def _conflicts(config: Config) -> dict[str, object]:
    """Each refusal, and whether the settings call for it."""
    data, augmentation, architecture, schedule = config.data, config.augmentation, config.architecture, config.schedule
    is_from_scratch = architecture.is_built_in or architecture.encoder.startswith(MODULE)
    has_other_sizes = augmentation.small_crops or schedule.start_size or schedule.view_size
    return {
        "--labelled and --unlabelled must be given together": bool(data.labelled) != bool(data.unlabelled),
        "give either --data-dir, or --labelled and --unlabelled": data.labelled and data.data_dir,
        "--truth needs --labelled and --unlabelled": data.truth and not data.labelled,
        "--num-base-classes may be None only with --labelled": data.num_base_classes is None and not data.labelled,
        "--base-classes names a class twice": len(set(data.base_classes)) < len(data.base_classes),
        "--num-base-classes must be the number of --base-classes": (
            data.base_classes and data.num_base_classes not in (None, len(data.base_classes))
        ),
        "--budget needs --recipe fast": schedule.budget is not None and config.recipe != "fast",
        "--budget plans rounds of stored targets, so --target-epochs 0 needs --budget None": (
            schedule.budget is not None and not config.objective.target_epochs
        ),
        "--tune-blocks and --encoder-lr-scale need an encoder that trains; add --recipe last-blocks": (
            architecture.frozen_views and (architecture.tune_blocks or schedule.encoder_lr_scale != 1)
        ),
        "--no-class-experts and --no-batch-experts leave nothing to train": not (
            architecture.class_experts or architecture.batch_experts
        ),
        f"pad_prob and rotate need --image-size {RESIDENT_SIZE} or less, without --treat-as-large; set them to 0": (
            not config.preprocessing.is_small and (augmentation.pad_prob or augmentation.rotate)
        ),
        "--whiten needs --frozen-views; use --no-whiten": architecture.whiten and config.trains_on_images,
        "--token-views trains the last block, so it takes no --frozen-views, --tune-blocks or --pretrained": (
            architecture.token_views
            and (architecture.frozen_views or architecture.tune_blocks or architecture.pretrained)
        ),
        "--optimiser muon needs an encoder that trains from scratch; use --optimiser sgd or adamw": (
            schedule.optimiser == "muon" and (architecture.frozen_views or not is_from_scratch)
        ),
        "small_area must give the smaller area first": augmentation.small_area[0] > augmentation.small_area[1],
        "view_size must not exceed --image-size": config.view_size > config.preprocessing.image_size,
        "--start-size must not exceed --image-size or view_size": (schedule.start_size or 0) > config.view_size,
        "view_size, --small-crops and --start-size need an encoder that trains, so --frozen-views 0": (
            has_other_sizes and not config.trains_on_images
        ),
        "convnet takes one image size, so no view_size, --small-crops or --start-size": (
            has_other_sizes and architecture.encoder == "convnet"
        ),
    }


def unused_settings(config: Config) -> dict[str, str]:
    """For each that was asked for and changes nothing in this run, a sentence that names its flag and says why."""
    data, architecture, schedule = config.data, config.architecture, config.schedule
    of_training = {*vars(config.augmentation), *vars(config.objective), *vars(schedule)} - {"seed", "survey"}
    causes = [
        (
            not config.trains,
            f"method frozen_views pretrained {_OF_HEADS} {_OF_STEPS} {' '.join(of_training)}",
            "nothing trains when a survey of frozen features answers; --labels-from heads changes that",
        ),
        *catalogue.unread(config.method, config.objective),
        (not config.has_heads, "calibrate", "the survey answers, and not the heads"),
        (
            config.surveys and not config.objective.survey,
            "survey",
            "the run needs a survey for its count or its labels",
        ),
        (not architecture.token_views, "token_gb guard", "no tokens are stored"),
        (config.has_heads, "guard", "the heads answer, and they need their training"),
        (schedule.optimiser != "muon", "muon_lr", "the optimiser is not muon"),
        (bool(architecture.frozen_views), "optimiser", "the encoder is frozen"),
        (architecture.encoder != "deepnet", "width", "the encoder is not deepnet"),
        (schedule.warmup_share is not None, "warmup_epochs", "the recipe warms up for a share of the steps"),
        (not architecture.batch_experts, "reg_weight", "there are no batch experts"),
        (not data.labelled, "held_out", "it applies to --labelled photos"),
        (bool(data.labelled), "test_per_class download labelled_share", "it applies to a --data-dir"),
        ("/" in architecture.encoder, "mean std", "a pretrained encoder brings its own"),
    ]
    values, unused = config.values(), dict[str, str]()
    for applies, names, cause in causes:
        for name in sorted(config.chosen.intersection(names.split())) if applies else ():
            shown = flag(f"no_{name}" if values[name] is False else name)
            unused.setdefault(name, f"{shown} has no effect, because {cause}")
    return unused
