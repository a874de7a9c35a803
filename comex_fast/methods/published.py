"""Accuracies from Yang et al. (CVPR 2022), in percent. Its task-agnostic ones are scored the official way."""

from comex_fast.config import Config

_KMEANS = {"cifar10": 72.5, "cifar100-20": 56.3, "cifar100-50": 28.3, "imagenet": 71.9}
# Task-aware novel train, then task-agnostic base, novel and all. ImageNet's is the mean over its three splits.
_METHODS = {
    "comex": {
        "cifar10": (93.6, 95.0, 92.6, 93.8),
        "cifar100-20": (85.7, 75.2, 77.3, 75.6),
        "cifar100-50": (53.4, 75.3, 53.5, 64.4),
        "cifar100-70": (41.8, 73.5, 41.5, 51.1),
        "imagenet": (90.9,),
    },
    "uno": {
        "cifar10": (92.6, 93.6, 89.9, 91.8),
        "cifar100-20": (85.0, 73.2, 73.1, 73.2),
        "cifar100-50": (52.9, 71.5, 50.7, 61.1),
        "cifar100-70": (38.5, 70.0, 38.1, 47.7),
        "imagenet": (90.6,),
    },
}
_METHOD_METRICS = ("task_aware.novel_train", *(f"task_agnostic_official.{part}" for part in ("base", "novel", "all")))
# Task-agnostic all.
_ABLATION = {
    "batch": {"cifar10": 89.9, "cifar100-50": 61.8},
    "batch+reg": {"cifar10": 91.5, "cifar100-50": 62.0},
    "batch+queue": {"cifar10": 90.8, "cifar100-50": 63.6},
    "class": {"cifar10": 91.0, "cifar100-50": 59.7},
    "class+queue": {"cifar10": 91.6, "cifar100-50": 61.3},
    "batch+class": {"cifar10": 92.7, "cifar100-50": 62.2},
    "batch+reg+class": {"cifar10": 93.1, "cifar100-50": 62.6},
    "batch+class+queue": {"cifar10": 93.6, "cifar100-50": 64.2},
    "batch+reg+class+queue": {"cifar10": 93.8, "cifar100-50": 64.4},
}


def published(config: Config, variant: str) -> dict[str, float]:
    """The paper's figures for a sweep's variant, by metric. Empty where the paper has none."""
    if config.own_method:
        return {}
    benchmark = "imagenet" if config.data.dataset == "imagenet" else config.preset
    figures: dict[str, float | None] = {"task_agnostic_official.all": _ABLATION.get(variant, {}).get(benchmark)}
    if variant == "default":
        figures = dict(zip(_METHOD_METRICS, _METHODS.get(config.method, {}).get(benchmark, ()), strict=False))
        figures["kmeans.novel_train"] = _KMEANS.get(benchmark)
    return {metric: value for metric, value in figures.items() if value is not None}
