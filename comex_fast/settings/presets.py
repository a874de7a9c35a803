"""Named settings. A preset sets up a benchmark, and a recipe or a method changes how any preset trains."""

from typing import Any, get_args

from comex_fast.errors import InputError
from comex_fast.methods import catalogue

Settings = dict[str, Any]

_BENCHMARK: Settings = {"equal_classes": True}
_CIFAR10 = _BENCHMARK | {"dataset": "cifar10", "mean": (0.491, 0.482, 0.447), "std": (0.202, 0.199, 0.201)}
_CIFAR100 = _BENCHMARK | {"dataset": "cifar100", "mean": (0.507, 0.487, 0.441), "std": (0.267, 0.256, 0.276)}
_IMAGENET = _BENCHMARK | {
    "dataset": "imagenet",
    "num_base_classes": 882,
    "num_novel_classes": 30,
    "image_size": 224,
    "centre_crop": 224 / 256,
    "min_area": 0.5,
    "pad_prob": 0.0,
    "blur_prob": 0.2,
    "pretrain_epochs": 100,
    "epochs": 60,
    "warmup_epochs": 5,
    "base_share": 0.5,
}
# A tenth of the epochs leaves no room for a warm-up. Half the batch, at half the rate, gives twice the steps.
_MINIATURE: Settings = {
    "dataset": "imagenet-mini",
    "num_base_classes": 40,
    "num_novel_classes": 8,
    "image_size": 64,
    "treat_as_large": True,
    "pretrain_epochs": 10,
    "epochs": 6,
    "warmup_epochs": 0,
    "batch_size": 128,
    "base_lr": 0.1,
}
_TINY_IMAGENET: Settings = {
    "dataset": "tiny-imagenet",
    "num_base_classes": 179,
    "num_novel_classes": 21,
    "image_size": 64,
    "centre_crop": 1.0,
}
_MINI_IMAGENET: Settings = {"dataset": "folders", "num_base_classes": 70, "num_novel_classes": 30, "image_size": 80}

# Each is a change from the defaults in `groups`, which are the paper's CIFAR recipe.
PRESETS: dict[str, Settings] = {
    "digits": {
        "recipe": "best",
        "dataset": "digits",
        "encoder": "convnet",
        "image_size": 8,
        "mean": (0.3, 0.3, 0.3),
        "std": (0.38, 0.38, 0.38),
        "min_area": 0.8,
        "pad_prob": 0.0,
        "rotate": 15.0,
        "flip_prob": 0.0,
        "jitter_prob": 0.0,
        "grey_prob": 0.0,
        "noise": 0.15,
        "hidden_dim": 256,
        "proj_dim": 64,
        "queue_size": 250,
        "pretrain_epochs": 10,
        "epochs": 30,
        "warmup_epochs": 3,
        "batch_size": 128,
        "base_lr": 0.05,
        "compile": False,
    },
    "small": {
        "recipe": "best",
        "encoder": "smallnet",
        "min_area": 0.5,
        "hidden_dim": 512,
        "proj_dim": 128,
        "pretrain_epochs": 10,
        "epochs": 15,
        "warmup_epochs": 2,
        "batch_size": 128,
        "base_lr": 0.05,
        "min_lr": 0.003,
        "weight_decay": 5e-4,
    },
    "frozen": {
        "recipe": "best",
        "encoder": "facebook/dinov2-small",
        "frozen_views": 3,
        "image_size": 112,
        "min_area": 0.5,
        "pad_prob": 0.0,
        "pretrain_epochs": 5,
        "epochs": 20,
        "warmup_epochs": 2,
        "compile": False,
    },
    "cifar10": _CIFAR10,
    "cifar100-20": _CIFAR100 | {"num_base_classes": 80, "num_novel_classes": 20},
    "cifar100-50": _CIFAR100 | {"num_base_classes": 50, "num_novel_classes": 50},
    "cifar100-70": _CIFAR100 | {"num_base_classes": 30, "num_novel_classes": 70},
    "imagenet-a": _IMAGENET | {"imagenet_split": "a"},
    "imagenet-b": _IMAGENET | {"imagenet_split": "b"},
    "imagenet-c": _IMAGENET | {"imagenet_split": "c"},
    "imagenet-mini": _IMAGENET | _MINIATURE,
    "tiny-imagenet": _IMAGENET | _TINY_IMAGENET,
    "mini-imagenet": _IMAGENET | _MINI_IMAGENET,
}


_UNO_V2: Settings = {"min_area": 0.5, "jitter": (0.4, 0.4, 0.2, 0.1), "small_crops": 2}
_UNO_V2_SMALL_IMAGES = _UNO_V2 | {"jitter_prob": 0.6, "grey_prob": 0.0, "solarise_prob": 0.1, "equalise_prob": 0.1}
_UNO_V2_CIFAR = _UNO_V2_SMALL_IMAGES | {"epochs": 500, "batch_size": 512, "base_lr": 0.4}
_UNO_V2_IMAGENET = _UNO_V2 | {
    "grey_prob": 0.2,
    "small_size": 96,
    "small_area": (0.08, 0.5),
    "small_probs": (0.8, 0.2, 0.5, 0.0, 0.0),
}
_BEST: Settings = {"reg_weight": 0.1}
_BEST_FROZEN = _BEST | {"whiten": True, "graph_start": True}
# Starting from good clusters, small heads and half the epochs are enough.
_BEST_FROZEN |= {"hidden_dim": 512, "proj_dim": 128, "epochs": 10}
# Whitening needs cached features. Steps that suit the experts would wreck pretrained weights.
_LAST_BLOCKS = _BEST_FROZEN | {"frozen_views": 0, "whiten": False, "tune_blocks": 2}
_LAST_BLOCKS |= {"batch_size": 64, "base_lr": 0.05, "encoder_lr_scale": 0.01}
_TUNED = _BEST_FROZEN | {"frozen_views": 0, "token_views": 2, "compile": True, "survey": True}
_TUNED |= {"pretrain_epochs": 0, "epochs": 40, "batch_size": 128, "base_share": 0.5, "warmup_share": 0.02}
_TUNED |= {"base_lr": 0.1, "min_lr": 1e-4, "weight_decay": 5e-5, "as_in_gcd": True, "method": catalogue.FOR_TUNING}
_IMAGENETS = ["imagenet-a", "imagenet-b", "imagenet-c"]
# `fast_recipe` adds the settings that follow from the task.
_FAST = _BEST | {"budget": "auto", "encoder": "deepnet", "image_size": 32, "centre_crop": 1.0, "treat_as_large": False}
_FAST |= {"optimiser": "muon", "warmup_share": 0.1, "discovery_muon_share": 0.3, "base_lr": 0.05, "min_lr": 0.001}
_FAST |= {"pretrain_weight_decay": 5e-4, "weight_decay": 5e-4, "label_smoothing": 0.2, "base_share": 0.25}
_FAST |= {"target_epochs": 3, "halved_rounds": 2, "head_epochs": 10, "views": 1, "queue_size": 0}
_FAST |= {"num_heads": 1, "overcluster_factor": 10, "hidden_dim": 512, "proj_dim": 128}
_FAST |= {"pretrain_min_area": 0.5, "min_area": 0.35, "pad_prob": 0.0, "blur_prob": 0.0}
_FAST |= {"compile": False, "log_every": 200}

# What each recipe changes, for the presets that have it.
RECIPES: dict[str, dict[str, Settings]] = {
    "paper": {name: {} for name in PRESETS},
    "best": dict.fromkeys(PRESETS, _BEST) | {"digits": _BEST | {"graph_start": True}, "frozen": _BEST_FROZEN},
    "uno-v2": {
        "small": _UNO_V2_SMALL_IMAGES,
        "cifar10": _UNO_V2_CIFAR | {"overcluster_factor": 10},
        "cifar100-20": _UNO_V2_CIFAR | {"overcluster_factor": 5},
        "cifar100-50": _UNO_V2_CIFAR,
        "cifar100-70": _UNO_V2_CIFAR,
    }
    | dict.fromkeys(_IMAGENETS, _UNO_V2_IMAGENET),
    "fast": {name: _FAST for name in PRESETS if name not in ("digits", "frozen")},
    "tuned": {"frozen": _TUNED},
    "last-blocks": {"frozen": _LAST_BLOCKS},
}
# What `labelled` changes in any preset.
_PHOTOS: Settings = {"num_base_classes": None, "num_novel_classes": "auto", "survey": True}


def defaults(name: str | None, recipe: str | None, method: str | None, settings: Settings) -> Settings:
    """What these names give, beside the `settings` that were asked for."""
    has_photos = bool(settings.get("labelled") or settings.get("unlabelled"))
    name = name or ("small" if settings.get("data_dir") or recipe == "fast" else "frozen" if has_photos else "digits")
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    recipe = recipe or PRESETS[name].get("recipe", "paper")
    recipes = [title for title, presets in RECIPES.items() if name in presets]
    if recipe not in recipes:
        raise InputError(f"preset {name} has no --recipe {recipe}; choose from {', '.join(recipes)}")
    asks_method, method = bool(method), method or own_method(name, recipe)
    if method not in get_args(catalogue.Name):
        raise InputError(f"there is no --method {method}; choose from {', '.join(get_args(catalogue.Name))}")

    values: Settings = PRESETS[name] | RECIPES[recipe][name] | {"all_classes": True}
    values |= catalogue.defaults(method, values.get("dataset", ""))
    if has_photos:
        values |= _PHOTOS
    if has_photos and values.get("frozen_views"):
        values["frozen_views"] = 1  # Encoding is most of such a run's time, and further views gain it little.
    is_mixed = name == "frozen" and (settings.get("labelled_share", 1) != 1 or recipe == "tuned")
    if (has_photos or is_mixed) and not asks_method and recipe != "fast":
        values["labels_from"] = "survey"
    if names := settings.get("base_classes"):
        values["num_base_classes"] = len(names)
    return values | {"preset": name, "recipe": recipe, "method": method}


def own_method(name: str, recipe: str) -> str:
    return RECIPES.get(recipe, {}).get(name, {}).get("method", catalogue.USUAL)
