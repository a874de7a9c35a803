"""What a report is made from. It loads no plotting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from comex_fast.evaluation.metrics import Metrics
from comex_fast.evaluation.scoring import Labelled
from comex_fast.inference.predictor import Predictor


@dataclass(frozen=True)
class Findings:
    """Features are the encoder's."""

    predictor: Predictor
    paths: list[str]
    read: Callable[[str], Image.Image]
    """The picture at one of `paths`."""
    features: Tensor
    places: np.ndarray
    """In the predictor's labels, or -1 for an image of no class."""
    confidences: np.ndarray
    is_certain: np.ndarray
    """Whether the user gave the label."""
    head_clusters: np.ndarray
    """[H, N]"""
    known: Labelled
    """Some or all training images of each base class."""
    truth: np.ndarray
    test: Labelled
    class_names: list[str]
    metrics: Metrics
    warnings: list[str]
    """They name no place on the user's disk."""
    log: list[dict[str, Any]]
