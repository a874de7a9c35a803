"""What the model answers for a set of images, under each protocol."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from comex_fast.config import Config
from comex_fast.method.model import Model
from comex_fast.results.scores import Scores, each_chunk


@dataclass(frozen=True)
class Predictions:
    """Class numbers [H, N], for each head and image."""

    as_base: np.ndarray
    """Among the base classes only."""
    as_novel: np.ndarray
    """Among the Cn clusters only, counted from 0."""
    agnostic: np.ndarray
    """Among all classes, by the one predictor."""
    confidence: np.ndarray
    """The probability of `agnostic`."""
    official_if_base: np.ndarray
    """Among all classes, as the official code answers for an image that it knows to be base."""
    official_if_novel: np.ndarray

    @classmethod
    def of(cls, model: Model, features: Tensor, config: Config) -> Self:
        chunks = each_chunk(model.experts, features, config.prediction.batch_expert_weight)
        answers = zip(*(_answers(scores, config) for scores in chunks), strict=True)
        return cls(*(torch.cat(parts, 1).cpu().numpy() for parts in answers))

    def take(self, images: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[:, images] for field in fields(self)))


def _answers(scores: Scores, config: Config) -> tuple[Tensor, ...]:
    cb, cn = scores.base.shape[-1], scores.novel.shape[-1]
    architecture = config.architecture
    experts = architecture.class_experts + architecture.batch_experts * config.prediction.batch_expert_weight
    confidence, agnostic = (scores.joint / (config.objective.temperature * experts)).softmax(-1).max(-1)
    return (
        scores.base.argmax(-1).expand(len(scores.novel), -1),
        scores.novel.argmax(-1),
        agnostic,
        confidence,
        # The official code adds the true set's batch expert a second time, to that set's columns.
        (scores.joint + pad(scores.base_batch, (0, cn))).argmax(-1),
        (scores.joint + pad(scores.novel_batch, (cb, 0))).argmax(-1),
    )
