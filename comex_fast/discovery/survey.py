"""A run's first look at its pile: which images belong to known classes, to which new ones, and to none."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from comex_fast.discovery.discoverer import Discoverer


class Survey(NamedTuple):
    labels: np.ndarray
    """For each unlabelled image a base class, a novel cluster or -1. As `Discoverer` numbers them."""
    novel_classes: int
    # The first release chose a threshold from these curves, and its runs' reports still draw them.
    threshold: float = 0.0
    thresholds: np.ndarray = np.zeros(0)
    probe_scores: np.ndarray = np.zeros(0)
    counts: np.ndarray = np.zeros(0, np.int64)


def survey(base: Tensor, base_labels: np.ndarray, pile: Tensor, count: int | None, seed: int) -> Survey:
    """base [Nb, D] with labels [Nb], and pile [Nn, D]. Without a `count` of novel classes, it is estimated."""
    given = np.concatenate([base_labels, np.full(len(pile), -1)])
    found = Discoverer("auto" if count is None else count, seed % 2**32).fit(torch.cat([base, pile]), given)
    return Survey(found.labels_[len(base) :], found.num_novel_classes_)
