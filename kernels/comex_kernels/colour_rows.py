"""The row of numbers that tells `colour_views` what to do to one view.

Brightness, contrast and saturation are each a blend, `own * pixel + grey * its grey + mean * the mean grey`. Jitter
takes them and the hue in a random order, so a chain of three blends, the hue and three more blends covers every order.
A chain is those 18 weights and then the hue's turn. A view gets an operation if its first column is positive.
"""

from typing import NamedTuple

import numpy as np

BLENDS = 6
CHAIN = 3 * BLENDS + 1
BLUR_RADIUS = 6

JITTER = 0
WHOLE_CHAIN = 1
# Contrast needs the mean grey of the image as the earlier steps leave it.
CHAIN_BEFORE_CONTRAST = WHOLE_CHAIN + CHAIN
GREY = CHAIN_BEFORE_CONTRAST + CHAIN
SOLARISE = GREY + 1
EQUALISE = GREY + 2
BLUR = GREY + 3
COLUMNS = GREY + 4


class Shares(NamedTuple):
    """The probability with which a view draws each operation. One whose share is 0 is never applied."""

    jitter: float = 1.0
    grey: float = 1.0
    solarise: float = 1.0
    equalise: float = 1.0
    blur: float = 1.0


def pack_colours(
    changes: np.ndarray,
    turns: np.ndarray,
    grey: np.ndarray,
    solarise_from: np.ndarray,
    equalise: np.ndarray,
    sigma: np.ndarray,
) -> np.ndarray:
    """The rows [n, COLUMNS] of n views.

    `changes` [n, 4] are to brightness, contrast, saturation and hue, where 0 changes nothing, and `turns` [n, 4] are
    their places in the order. The others are [n]: two flags, the level from 0 to 1 at which solarising starts (2 for
    none), and the blur's standard deviation in pixels (0 for none).
    """
    before_contrast = np.where(turns < turns[:, 1:2], changes, 0.0)
    jitter = changes.any(1), _chain(changes, turns), _chain(before_contrast, turns)
    return np.column_stack([*jitter, grey, 1 - solarise_from, equalise, sigma]).astype(np.float32)


def _chain(changes: np.ndarray, turns: np.ndarray) -> np.ndarray:
    rows = np.arange(len(changes))
    after_hue = turns[:, :3] > turns[:, 3:]
    slots = turns[:, :3] + 2 * after_hue
    blends = np.tile([1.0, 0.0, 0.0], (len(changes), BLENDS, 1))
    blends[rows[:, None], slots, 0] += changes[:, :3]
    blends[rows, slots[:, 1], 2] = -changes[:, 1]
    blends[rows, slots[:, 2], 1] = -changes[:, 2]
    return np.column_stack([blends.reshape(len(changes), -1), changes[:, 3]])
