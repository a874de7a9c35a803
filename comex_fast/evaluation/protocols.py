"""What the model answers for a set of images, under each protocol."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from comex_fast.config import Config
from comex_fast.inference.predictor import Predictor, agnostic_logits, chunks
from comex_fast.inference.scores import Scores
from comex_fast.methods.model import Model, ModelWithHeads


@dataclass(frozen=True)
class ProtocolAnswers:
    """Class numbers [H, N], for each head and image. A model without heads has one row, and only the first three."""

    as_base: np.ndarray
    """Among the base classes only."""
    as_novel: np.ndarray
    """Among the Cn clusters only, counted from 0."""
    agnostic: np.ndarray
    """Among all classes, by the one predictor."""
    summed: np.ndarray | None = None
    """Among all classes, by the experts' summed logits. Without calibration, that is the one predictor."""
    official_if_base: np.ndarray | None = None
    """Among all classes, as the official code answers for an image that it knows to be base."""
    official_if_novel: np.ndarray | None = None

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model, features: Tensor, config: Config) -> Self:
        if not len(features):  # Nothing was held out, or a survey found nothing novel.
            return cls.of(model, torch.zeros(1, features.shape[1]), config).take(np.zeros(1, bool))
        answers = [torch.stack(_answers(model, chunk, config)).int() for chunk in chunks(features, model)]
        return cls(*torch.cat(answers, -1).cpu().long().numpy())

    def named(self, predictor: Predictor, features: Tensor) -> Self:
        """With the predictor's head answering as the user sees it, where clusters with one name are one."""
        if not len(features):
            return self
        naming, head = predictor.naming, predictor.head
        as_novel, agnostic = self.as_novel.copy(), self.agnostic.copy()
        as_novel[head] = np.array(naming.label_of[naming.num_base :])[as_novel[head]]
        agnostic[head] = predictor.places_by_rule(features)
        return replace(self, as_novel=as_novel, agnostic=agnostic)

    def take(self, images: np.ndarray) -> Self:
        return type(self)(*(answers[:, images] for answers in vars(self).values() if answers is not None))


def _answers(model: Model, features: Tensor, config: Config) -> tuple[Tensor, ...]:
    features, (cb, cn) = model.whitening(features), config.data.classes
    if not isinstance(model, ModelWithHeads):
        logits = agnostic_logits(model, features, config)
        return logits[..., :cb].argmax(-1), logits[..., cb:].argmax(-1), logits.argmax(-1)
    scores = Scores.of(model.experts, features, config.prediction.batch_expert_weight)
    return (
        scores.base.argmax(-1).expand(model.experts.num_heads, -1),
        scores.novel.argmax(-1),
        (scores.joint if model.readout is None else agnostic_logits(model, features, config)).argmax(-1),
        scores.joint.argmax(-1),
        # The official code adds the true set's batch expert a second time, to that set's columns.
        (scores.joint + pad(scores.base_batch, (0, cn))).argmax(-1),
        (scores.joint + pad(scores.novel_batch, (cb, 0))).argmax(-1),
    )
