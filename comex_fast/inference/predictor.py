"""The one predictor for base and novel classes together, under the user's names."""

from collections.abc import Iterable
from itertools import starmap
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from comex_fast.config import Config
from comex_fast.errors import InputError
from comex_fast.files import write_csv
from comex_fast.inference.naming import Naming
from comex_fast.inference.scores import Scores
from comex_fast.method.model import Model

REJECTED = "rejected"
CHUNK = 1024  # The logits of all ImageNet would not fit at once.


class Answer(NamedTuple):
    label: str
    """Empty if the answer is rejected."""
    kind: str
    """base, novel or rejected"""
    confidence: float

    def rejected(self) -> "Answer":
        return Answer("", REJECTED, self.confidence)


class Predictor(nn.Module):
    """The encoder's features [N, D] -> the probability of each of `naming.labels`, [N, labels]."""

    merged: Tensor

    def __init__(self, model: Model, config: Config, naming: Naming) -> None:
        super().__init__()
        self.model, self.config, self.naming, self.head = model.eval(), config, naming, model.best_head
        self.base = naming.num_base
        cluster_labels = torch.tensor(naming.label_of[self.base :], device=model.device)
        self.register_buffer("merged", one_hot(cluster_labels, len(naming.labels)).float())

    def forward(self, features: Tensor) -> Tensor:
        probabilities = self._logits(features).softmax(-1)
        base = nn.functional.pad(probabilities[:, : self.base], (0, len(self.naming.labels) - self.base))
        return base + probabilities[:, self.base :] @ self.merged

    def _logits(self, features: Tensor) -> Tensor:
        return agnostic_logits(self.model, self.model.whitening(features), self.config)[self.head]

    @torch.no_grad()
    def probabilities(self, features: Tensor) -> Tensor:
        """[N, base classes and clusters] on the CPU, before any merge."""
        return torch.cat(
            [self._logits(chunk.to(self.model.device)).softmax(-1).cpu() for chunk in features.split(CHUNK)]
        )

    def groups(self, features: Tensor) -> np.ndarray:
        """Each image's likeliest base class or cluster."""
        return self.probabilities(features).argmax(1).numpy()

    @torch.no_grad()
    def rank(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The confidences and the places in `naming.labels` of each image's likeliest labels: [N, k] on the CPU."""
        k, confidences, places = min(k, len(self.naming.labels)), [], []
        for chunk in features.split(CHUNK):
            probabilities = self(chunk.to(self.model.device))
            best = probabilities.max(-1, keepdim=True) if k == 1 else probabilities.topk(k)
            confidences.append(best.values.cpu())
            places.append(best.indices.cpu())
        return torch.cat(confidences).clamp(max=1), torch.cat(places)

    def choose(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's confidence and its place in `naming.labels`."""
        confidences, places = self.rank(features, 1)
        return confidences[:, 0], places[:, 0]

    def ranked_answers(self, features: Tensor, k: int = 1, reject_below: float = 0.0) -> list[list[Answer]]:
        def answer(confidence: float, place: int) -> Answer:
            given = Answer(self.naming.labels[place], self.naming.kind(place), confidence)
            return given.rejected() if confidence < reject_below else given

        confidences, places = self.rank(features, k)
        return [list(map(answer, *row)) for row in zip(confidences.tolist(), places.tolist(), strict=True)]

    def answers(self, features: Tensor, reject_below: float = 0.0) -> list[Answer]:
        return [best for (best,) in self.ranked_answers(features, 1, reject_below)]


def agnostic_logits(model: Model, whitened: Tensor, config: Config) -> Tensor:
    """The one predictor's logits for each head: [N, D] -> [H, N, Cb + Cn]."""
    if model.readout is not None:
        return model.readout(normalize(whitened, dim=-1)).expand(model.experts.num_heads, -1, -1)
    architecture, batch_weight = config.architecture, config.prediction.batch_expert_weight
    experts = architecture.class_experts + architecture.batch_experts * batch_weight
    return Scores.of(model.experts, whitened, batch_weight).joint / (config.objective.temperature * experts)


def check_thresholds(reject_below: float, reject_unfamiliar: float) -> None:
    for flag, value in ("--reject-below", reject_below), ("--reject-unfamiliar", reject_unfamiliar):
        if not 0 <= value <= 1:
            raise InputError(f"{flag} must be from 0 to 1, not {value}")


def check_count(k: int) -> None:
    if not (isinstance(k, Integral) and k >= 1):
        raise InputError(f"--top-k must be a whole number from 1, not {k}")


def write_answers(path: Path, rows: Iterable[tuple[str, list[Answer]]], k: int = 1) -> None:
    """Each row has `k` answers. The columns of all but the first end in their rank."""
    later = [f"{field}_{rank}" for rank in range(2, k + 1) for field in Answer._fields]

    def cells(name: str, answers: list[Answer]) -> list[str]:
        return [name, *(cell for label, kind, confidence in answers for cell in (label, kind, f"{confidence:.4f}"))]

    write_csv(path, ["path", *Answer._fields, *later], starmap(cells, rows))
