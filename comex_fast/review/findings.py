"""What a report is made from. It loads no plotting."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from comex_fast.data.images import Images
from comex_fast.discovery.survey import Survey
from comex_fast.evaluation.metrics import Metrics
from comex_fast.inference.assignments import Assigned
from comex_fast.inference.predictor import Predictor


@dataclass(frozen=True)
class Labelled:
    """Images with their true classes."""

    features: Tensor
    labels: np.ndarray

    def take(self, chosen: np.ndarray) -> "Labelled":
        """By a mask. The usual one keeps every image, and then nothing is copied."""
        return self if chosen.all() else Labelled(self.features[chosen], self.labels[chosen])


@dataclass(frozen=True)
class Findings:
    """Features are the encoder's."""

    predictor: Predictor
    pile: Images
    features: Tensor
    assigned: Assigned
    head_clusters: np.ndarray
    """[H, N]"""
    known: Labelled
    """Some or all training images of each base class."""
    scored: dict[str, Labelled]
    """By the caption of their confusion matrix."""
    class_names: list[str]
    metrics: Metrics
    warnings: list[str]
    log: list[dict[str, Any]]
    survey: Survey | None
