"""A run's first look at its pile: which images belong to known classes, to which new ones, and to none."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from comex_fast.discovery.discoverer import Discoverer
from comex_fast.discovery.whole_set import without_nuisance

# The search takes quadratic time, and a known class is placed well enough by a sample.
_MOST_LABELLED = 50_000


class Survey(NamedTuple):
    labels: np.ndarray
    """For each unlabelled image a base class, a novel cluster or -1. As `Discoverer` numbers them."""
    novel_classes: int


def labelled_sample(base_labels: np.ndarray, seed: int) -> np.ndarray:
    """The places of the labelled images that a survey needs. Every class keeps at least one."""
    order = np.random.default_rng(seed).permutation(len(base_labels))
    one_of_each = np.unique(base_labels, return_index=True)[1]
    return np.union1d(order[:_MOST_LABELLED], one_of_each)


def survey(base: Tensor, base_labels: np.ndarray, pile: Tensor, count: int | None, seed: int) -> Survey:
    """base [Nb, D] with labels [Nb], and pile [Nn, D]. Without a `count` of novel classes, it is estimated."""
    given = np.concatenate([base_labels, np.full(len(pile), -1)])
    found = Discoverer("auto" if count is None else count, seed % 2**32).fit(torch.cat([base, pile]), given)
    return Survey(found.labels_[len(base) :], found.num_novel_classes_)


def survey_of_new(base: Tensor, base_labels: np.ndarray, pile: Tensor, count: int | None, seed: int) -> Survey:
    """As `survey`, for a pile that holds no known class. The base classes only teach it what to ignore.

    No image is left out as clutter. A class that fills most of the pile lies near its mean, and would pass for that.
    """
    units = without_nuisance(base, torch.from_numpy(base_labels), pile)
    found = Discoverer("auto" if count is None else count, seed % 2**32).fit(units)
    clusters = np.where(found.labels_ < 0, found.predict(units), found.labels_)
    return Survey(clusters + base_labels.max() + 1, found.num_novel_classes_)
