"""Named settings. A preset sets up a benchmark, and a recipe or a method changes how any preset trains."""

from typing import Any

from comex_fast.config import Config
from comex_fast.errors import InputError

Settings = dict[str, Any]

_CIFAR10: Settings = {"dataset": "cifar10", "mean": (0.491, 0.482, 0.447), "std": (0.202, 0.199, 0.201)}
_CIFAR100: Settings = {"dataset": "cifar100", "mean": (0.507, 0.487, 0.441), "std": (0.267, 0.256, 0.276)}
_IMAGENET: Settings = {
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

# Each is a change from the defaults in `config`, which are the paper's CIFAR recipe.
PRESETS: dict[str, Settings] = {
    "digits": {
        "dataset": "digits",
        "encoder": "convnet",
        "image_size": 8,
        "mean": (0.3, 0.3, 0.3),
        "std": (0.38, 0.38, 0.38),
        "min_area": 0.8,
        "pad_prob": 0.0,
        "rotate": 10.0,
        "flip_prob": 0.0,
        "jitter_prob": 0.0,
        "grey_prob": 0.0,
        "noise": 0.1,
        "hidden_dim": 256,
        "proj_dim": 64,
        "pretrain_epochs": 10,
        "epochs": 60,
        "warmup_epochs": 3,
        "base_lr": 0.1,
        "compile": False,
    },
    "small": _CIFAR10
    | {"dataset": "folders", "encoder": "resnet10", "pretrain_epochs": 10, "epochs": 15, "warmup_epochs": 2},
    "frozen": {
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
}


def preset(name: str = "digits", **settings: Any) -> Config:
    """A preset's configuration, with any settings changed: `preset("cifar10", data_dir="data", epochs=20)`."""
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return Config(name).with_settings(**PRESETS[name] | settings)
