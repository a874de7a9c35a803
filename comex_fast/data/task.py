"""A discovery problem, with what training may see kept apart from what only evaluation may."""

import hashlib
import os
from dataclasses import dataclass

import numpy as np

from comex_fast.data.images import Images


@dataclass(frozen=True)
class Task:
    """What training may see. `base` and `novel` are row numbers in `images`."""

    images: Images
    base: np.ndarray
    base_labels: np.ndarray
    novel: np.ndarray
    base_names: list[str]
    damaged: list[str]
    """Files left out because they cannot be read."""

    def fingerprint(self) -> str:
        """Changes with the training images' names, order or labels, and not with where they are kept."""
        digest = hashlib.sha256(self.base_labels.astype("<i8").tobytes())
        for row in np.concatenate([self.base, self.novel]).tolist():
            digest.update(os.fsencode(self.images.paths[row].rpartition(os.sep)[2]))
        return digest.hexdigest()


@dataclass(frozen=True)
class Truth:
    """What only evaluation may see. Labels count the base classes first, then the novel ones."""

    novel_labels: np.ndarray
    test: np.ndarray
    test_labels: np.ndarray
