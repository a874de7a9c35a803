"""What the model answers for a set of images, under each protocol."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from comex_fast.config import Config
from comex_fast.inference.scores import Scores
from comex_fast.method.model import Model

CHUNK = 1024  # The logits of all ImageNet would not fit at once.


@dataclass(frozen=True)
class ProtocolAnswers:
    """Class numbers [H, N], for each head and image."""

    as_base: np.ndarray
    """Among the base classes only."""
    as_novel: np.ndarray
    """Among the Cn clusters only, counted from 0."""
    agnostic: np.ndarray
    """Among all classes, by the one predictor."""
    summed: np.ndarray
    """Among all classes, by the experts' summed logits. Without calibration, that is the one predictor."""
    official_if_base: np.ndarray
    """Among all classes, as the official code answers for an image that it knows to be base."""
    official_if_novel: np.ndarray

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model, features: Tensor, config: Config) -> Self:
        if not len(features):  # Nothing was held out, or a survey found nothing novel.
            return cls(*(np.zeros((model.experts.num_heads, 0), np.int64) for _ in fields(cls)))
        chunks = (chunk.to(model.device) for chunk in features.split(CHUNK))
        answers = zip(*(_answers(model, chunk, config) for chunk in chunks), strict=True)
        return cls(*(torch.cat(parts, 1).cpu().numpy() for parts in answers))

    def take(self, images: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[:, images] for field in fields(self)))


def agnostic_logits(model: Model, whitened: Tensor, config: Config) -> Tensor:
    """The one predictor's logits for each head: [N, D] -> [H, N, Cb + Cn]."""
    if model.readout is not None:
        return model.readout(normalize(whitened, dim=-1)).expand(model.experts.num_heads, -1, -1)
    architecture, batch_weight = config.architecture, config.prediction.batch_expert_weight
    experts = architecture.class_experts + architecture.batch_experts * batch_weight
    return Scores.of(model.experts, whitened, batch_weight).joint / (config.objective.temperature * experts)


def _answers(model: Model, features: Tensor, config: Config) -> tuple[Tensor, ...]:
    features = model.whitening(features)
    scores = Scores.of(model.experts, features, config.prediction.batch_expert_weight)
    heads, cb, cn = model.experts.num_heads, model.experts.num_base, model.experts.num_novel
    return (
        scores.base.argmax(-1).expand(heads, -1),
        scores.novel.argmax(-1),
        (scores.joint if model.readout is None else agnostic_logits(model, features, config)).argmax(-1),
        scores.joint.argmax(-1),
        # The official code adds the true set's batch expert a second time, to that set's columns.
        (scores.joint + pad(scores.base_batch, (0, cn))).argmax(-1),
        (scores.joint + pad(scores.novel_batch, (cb, 0))).argmax(-1),
    )
