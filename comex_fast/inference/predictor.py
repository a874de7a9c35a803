"""The one predictor for base and novel classes together, under the user's names."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from comex_fast.config import Config
from comex_fast.errors import InputError
from comex_fast.evaluation.protocols import CHUNK, agnostic_logits
from comex_fast.files import write_csv
from comex_fast.inference.naming import Naming
from comex_fast.method.model import Model

REJECTED = "rejected"


class Answer(NamedTuple):
    label: str
    """Empty if the answer is rejected."""
    kind: str
    """base, novel or rejected"""
    confidence: float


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
        probabilities = agnostic_logits(self.model, self.model.whitening(features), self.config)[self.head].softmax(-1)
        base = nn.functional.pad(probabilities[:, : self.base], (0, len(self.naming.labels) - self.base))
        return base + probabilities[:, self.base :] @ self.merged

    @torch.no_grad()
    def choose(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's confidence and its place in `naming.labels`, on the CPU."""
        best = [self(chunk.to(self.model.device)).max(-1) for chunk in features.split(CHUNK)]
        confidences, places = (torch.cat(parts).cpu() for parts in zip(*best, strict=True))
        return confidences.clamp(max=1), places

    def answers(self, features: Tensor, reject_below: float = 0.0) -> list[Answer]:
        return [
            Answer("", REJECTED, confidence)
            if confidence < reject_below
            else Answer(self.naming.labels[place], self.naming.kind(place), confidence)
            for confidence, place in zip(*(part.tolist() for part in self.choose(features)), strict=True)
        ]


def check_threshold(reject_below: float) -> None:
    if not 0 <= reject_below <= 1:
        raise InputError(f"--reject-below must be from 0 to 1, not {reject_below}")


def write_answers(path: Path, rows: Iterable[tuple[str, Answer]]) -> None:
    cells = ([name, answer.label, answer.kind, f"{answer.confidence:.4f}"] for name, answer in rows)
    write_csv(path, ["path", *Answer._fields], cells)
