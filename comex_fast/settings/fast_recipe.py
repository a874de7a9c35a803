"""The settings of `--recipe fast` that follow from the task and the budget. docs/fast.md gives the reasons."""

import math
from typing import Any, NamedTuple

PLANNED = "width image_size batch_size pretrain_min_area pad_prob pad pretrain_epochs epochs target_epochs".split()  # noqa: SIM905
# The usual run: this width and batch suit this many PFLOP, which is what CIFAR gets by default.
_WIDTH, _BATCH, _BUDGET = 64, 512, 1.2
_PFLOP_PER_IMAGE = 24e-6
_MOST_PRETRAIN_EPOCHS = 30
# What is left pays for the clustering, the heads' last fit and the calibration.
_PLANNED_SHARE = 0.985
_TRAINING_PER_RENEWAL = 5
COMPILED_FROM = 100
"""PFLOP. Compiling takes minutes and spares a card about a quarter of each step, so a shorter run would lose by it."""


class Costs(NamedTuple):
    """In FLOP."""

    pretraining_epoch: int
    discovery_epoch: int
    renewal: int


def default_budget(images: int, side: int) -> float:
    """PFLOP for this many images, whose shorter side has so many pixels. Above 32, larger patches make up for it."""
    return _PFLOP_PER_IMAGE * images * min(1, side / 32) ** 2


def shapes(budget: float, side: int) -> dict[str, Any]:
    """The encoder, its input and the batch. Rounds gain more than channels, so the widths grow slowly."""
    scale = (budget / _BUDGET) ** 0.25
    width = max(32, 16 * round(_WIDTH * scale / 16))
    return {
        "width": width,
        "compile": budget >= COMPILED_FROM,
        # The patches have a channel for each pixel of this side, and a narrower convolution would waste them.
        "image_size": min(side, max(64, min(width // 32 * 32, 128))),
        "batch_size": min(_BATCH, max(32, 2 ** round(math.log2(_BATCH * scale)))),
    }


def views(image_size: int) -> dict[str, Any]:
    """A small picture is shifted where it can be, because an enlarged crop is blurrier than what evaluation sees."""
    if image_size < 48:
        return {"pretrain_min_area": 1.0, "pad_prob": 0.5, "pad": max(1, image_size * 3 // 32)}
    return {"pretrain_min_area": 0.6, "pad_prob": 0.0}


def rounds(budget: float, labelled_share: float, costs: Costs) -> dict[str, Any]:
    """The epochs that spend the budget. Pretraining gets more of it, the larger the labelled share of the images."""
    flop = _PLANNED_SHARE * budget * 1e15 - costs.renewal  # The last renewal follows the last round.
    pretraining = min(max(1, round(0.4 * labelled_share * flop / costs.pretraining_epoch)), _MOST_PRETRAIN_EPOCHS)
    flop -= pretraining * costs.pretraining_epoch

    length = max(1, round(_TRAINING_PER_RENEWAL * costs.renewal / costs.discovery_epoch))
    count = max(1, round(flop / (length * costs.discovery_epoch + costs.renewal)))
    epochs = max(1, int((flop - count * costs.renewal) / costs.discovery_epoch))
    return {"pretrain_epochs": pretraining, "epochs": epochs, "target_epochs": math.ceil(epochs / count)}
