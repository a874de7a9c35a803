"""The settings of `--recipe fast` that follow from the task and the budget. docs/fast.md gives the reasons."""

import math
from typing import Any, NamedTuple

PLANNED = ("width", "image_size", "view_size", "batch_size", "base_share", "pretrain_epochs", "epochs", "target_epochs")
# The usual run: this width and batch suit this many PFLOP, which is what CIFAR gets by default.
_WIDTH, _BATCH, _BUDGET = 64, 512, 1.2
_PFLOP_PER_IMAGE = 24e-6
_MOST_PRETRAIN_EPOCHS = 30
# What is left pays for the clustering, the heads' last fit and the calibration.
_PLANNED_SHARE = 0.985
_TRAINING_PER_RENEWAL = 5
# Below it, the last maps would have one cell, and only the middle of their filters would train.
_SMALLEST_VIEW = 16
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


def view_size(image_size: int) -> int:
    """At three quarters of the side, a usual crop shows things as large as they are in the whole picture."""
    return min(image_size, max(_SMALLEST_VIEW, 3 * image_size // 4))


def base_share(labelled_share: float) -> float:
    """Of a batch in discovery. Novel rows teach more, but a few of them among many labelled ones are soon learnt."""
    return max(0.25, labelled_share / 2)


def rounds(budget: float, labelled_share: float, costs: Costs) -> dict[str, Any]:
    """The epochs that spend the budget. Pretraining gets more of it, the larger the labelled share of the images."""
    flop = _PLANNED_SHARE * budget * 1e15 - costs.renewal  # The last renewal follows the last round.
    pretraining = min(max(1, round(0.4 * labelled_share * flop / costs.pretraining_epoch)), _MOST_PRETRAIN_EPOCHS)
    flop -= pretraining * costs.pretraining_epoch

    length = max(1, round(_TRAINING_PER_RENEWAL * costs.renewal / costs.discovery_epoch))
    whole_rounds, rest = divmod(max(0, flop), length * costs.discovery_epoch + costs.renewal)
    last = int((rest - costs.renewal) // costs.discovery_epoch)
    if whole_rounds and 2 * last < length:  # So short a round would waste the lowest rate.
        last = 0
    epochs = max(1, int(whole_rounds) * length + last)
    return {"pretrain_epochs": pretraining, "epochs": epochs, "target_epochs": min(length, epochs)}
