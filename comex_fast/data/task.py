"""A discovery problem, with what training may see kept apart from what only evaluation may."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from comex_fast.data.decoding.pictures import why_unreadable
from comex_fast.data.images import Images

UNKNOWN = -1


@dataclass(frozen=True)
class Task:
    """What training may see. `base` and `novel` are the labelled and the unlabelled rows of `images`."""

    images: Images
    base: np.ndarray
    base_labels: np.ndarray
    novel: np.ndarray
    base_names: list[str]
    damaged: list[str]
    """Files left out because they cannot be read."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why other files are left out, and why those of `damaged` are that cannot be opened again to see."""
    copies: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The unlabelled files that have a labelled photo's content. They take its label, and are not trained on."""
    indices: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """For each training image, its place in the caller's Dataset, or else in `base` or in `novel` as they were read."""

    def numbered(self) -> Self:
        """With `indices` by the places in `base` and `novel`."""
        indices = np.zeros(len(self.images), np.int64)
        indices[self.base], indices[self.novel] = np.arange(len(self.base)), np.arange(len(self.novel))
        return replace(self, indices=indices)

    def skipped(self, damaged_rows: Iterable[int]) -> dict[str, str]:
        """Each file that is left out, in sorted order, with its reason. These rows turned out unreadable later."""
        reasons = {path: why_unreadable(path) for path in self.damaged if path not in self.reasons} | self.reasons
        reasons |= {self.images.paths[row]: self.images.why_unreadable(row) for row in damaged_rows}
        return dict(sorted(reasons.items()))

    def with_labels(self, labels: np.ndarray) -> Self:
        """The task once the novel rows with a base class among `labels` are moved to it. Those with -1 are left out."""
        known = (labels >= 0) & (labels < len(self.base_names))
        return replace(
            self,
            base=np.concatenate([self.base, self.novel[known]]),
            base_labels=np.concatenate([self.base_labels, labels[known]]),
            novel=self.novel[labels >= len(self.base_names)],
        )

    def fingerprint(self) -> str:
        """Of the training images' names, order and labels. Runs without a manifest know their images by it."""
        digest = hashlib.sha256(self.base_labels.astype("<i8").tobytes())
        for row in np.concatenate([self.base, self.novel]).tolist():
            digest.update(os.fsencode(self.images.file_name(row)))
        return digest.hexdigest()


@dataclass(frozen=True)
class Truth:
    """What only evaluation may see. Labels count the base classes first, then the novel ones."""

    novel_labels: np.ndarray
    """For each unlabelled image. In a user's pile it may be a base class, or UNKNOWN."""
    test: np.ndarray
    test_labels: np.ndarray
    novel_names: list[str]
