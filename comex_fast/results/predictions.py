"""What the model answers for a set of images, under each protocol."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from comex_fast.config import Config
from comex_fast.method.model import Model
from comex_fast.results.scores import Scores

_CHUNK = 1024  # The logits of all ImageNet would not fit at once.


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
    summed: np.ndarray
    """Among all classes, by the experts' summed logits. Without calibration, that is the one predictor."""
    official_if_base: np.ndarray
    """Among all classes, as the official code answers for an image that it knows to be base."""
    official_if_novel: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model, features: Tensor, config: Config) -> Self:
        chunks = (chunk.to(model.head_losses.device) for chunk in features.split(_CHUNK))
        answers = zip(*(_answers(model, chunk, config) for chunk in chunks), strict=True)
        return cls(*(torch.cat(parts, 1).cpu().numpy() for parts in answers))

    def take(self, images: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[:, images] for field in fields(self)))


def _answers(model: Model, features: Tensor, config: Config) -> tuple[Tensor, ...]:
    architecture, batch_weight = config.architecture, config.prediction.batch_expert_weight
    features = model.whitening(features)
    scores = Scores.of(model.experts, features, batch_weight)
    heads, cb, cn = model.experts.num_heads, model.experts.num_base, model.experts.num_novel
    if model.readout is None:
        experts = architecture.class_experts + architecture.batch_experts * batch_weight
        logits = scores.joint / (config.objective.temperature * experts)
    else:
        logits = model.readout(normalize(features, dim=-1)).expand(heads, -1, -1)
    confidence, agnostic = logits.softmax(-1).max(-1)
    return (
        scores.base.argmax(-1).expand(heads, -1),
        scores.novel.argmax(-1),
        agnostic,
        confidence,
        scores.joint.argmax(-1),
        # The official code adds the true set's batch expert a second time, to that set's columns.
        (scores.joint + pad(scores.base_batch, (0, cn))).argmax(-1),
        (scores.joint + pad(scores.novel_batch, (cb, 0))).argmax(-1),
    )
