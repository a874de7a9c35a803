"""The one predictor for base and novel classes together, under the user's names."""

from collections.abc import Iterable, Iterator
from itertools import starmap
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot, pad

from comex_fast.config import Config
from comex_fast.errors import InputError
from comex_fast.inference.naming import Naming
from comex_fast.inference.recognition import UNFAMILIAR, Recognition
from comex_fast.inference.scores import Scores
from comex_fast.io.csv_output import write_csv
from comex_fast.machine.transfer import upload
from comex_fast.methods.model import Model, ModelWithHeads

REJECTED = "rejected"
_LEAD = 0.02


class Answer(NamedTuple):
    label: str
    """Empty if the answer is rejected."""
    kind: str
    """base, novel or rejected"""
    confidence: float


class Predictor(nn.Module):
    """The encoder's features [N, D] -> [N, labels + 1]: the probability of each of `naming.labels`, then of none."""

    merged: Tensor
    label_of: Tensor

    def __init__(self, model: Model, config: Config, naming: Naming, recognition: Recognition | None = None) -> None:
        super().__init__()
        self.model, self.config, self.naming, self.recognition = model.eval(), config, naming, recognition
        self.head, self.base = model.best_head, naming.num_base
        self.register_buffer("label_of", upload(np.array(naming.label_of), model.device))
        self.register_buffer("merged", one_hot(self.label_of[self.base :], len(naming.labels) + 1).float())

    def forward(self, features: Tensor) -> Tensor:
        probabilities = self.by_rule(features)
        if self.recognition is None:
            return probabilities
        recalled = self.recognition.recall(features)
        places = self.label_of[recalled.groups.clamp(min=0)][:, None]
        own = (torch.arange(probabilities.shape[1], device=places.device) == places).float()
        # A remembered photo's label gets just enough to lead, or all if it is the user's word.
        rival, lacking = (probabilities * (1 - own)).amax(1, keepdim=True), (probabilities * own).sum(1, keepdim=True)
        lacking = (rival + _LEAD - lacking).clamp(min=0)
        raised = torch.where(recalled.is_certain[:, None], own, (probabilities + lacking * own) / (1 + lacking))
        return torch.where((recalled.is_known & (recalled.groups >= 0))[:, None], raised, probabilities)

    def by_rule(self, features: Tensor) -> Tensor:
        """As if it remembered no photo."""
        probabilities = self._logits(features).softmax(-1)
        base = pad(probabilities[:, : self.base], (0, self.merged.shape[1] - self.base))
        return base + probabilities[:, self.base :] @ self.merged

    def familiarity(self, features: Tensor) -> Tensor:
        if self.recognition is None:
            raise InputError("this run has no familiarity score; train it again with --labelled or --survey")
        return self.recognition(features.to(self.model.device))

    def _logits(self, features: Tensor) -> Tensor:
        whitened = self.model.whitening(features)
        if self.recognition is not None and self.recognition.readout is not None:
            return self.recognition.readout(normalize(whitened, dim=-1))
        return agnostic_logits(self.model, whitened, self.config)[self.head]

    @torch.no_grad()
    def groups(self, features: Tensor) -> np.ndarray:
        """Each image's likeliest base class or cluster, before any merge."""
        return torch.cat([self._logits(chunk).argmax(1) for chunk in chunks(features, self.model)]).cpu().numpy()

    @torch.no_grad()
    def places(self, features: Tensor) -> np.ndarray:
        """Each image's likeliest place in `naming.labels`, or -1 where that is no class."""
        places = torch.cat([self(chunk).argmax(1) for chunk in chunks(features, self.model)]).cpu().numpy()
        return np.where(places == len(self.naming.labels), -1, places)

    @torch.no_grad()
    def places_by_rule(self, features: Tensor) -> np.ndarray:
        """Each image's likeliest place in `naming.labels`, for scoring images that it must not remember."""
        return (
            torch.cat([self.by_rule(chunk)[:, :-1].argmax(1) for chunk in chunks(features, self.model)]).cpu().numpy()
        )

    @torch.no_grad()
    def confidences(self, features: Tensor, places: np.ndarray) -> np.ndarray:
        """In these places of the labels, or in the likeliest label where a place is -1."""
        parts = []
        for chunk, own in zip(chunks(features, self.model), chunks(torch.from_numpy(places), self.model), strict=True):
            probabilities = self(chunk)[:, :-1]
            chosen = probabilities.gather(1, own.clamp(min=0).long()[:, None])[:, 0]
            parts.append(torch.where(own < 0, probabilities.amax(1), chosen))
        return torch.cat(parts).clamp(max=1).cpu().numpy()

    @torch.no_grad()
    def ranked_answers(
        self, features: Tensor, k: int, reject_below: float = 0.0, reject_unfamiliar: float | None = None
    ) -> list[list[Answer]]:
        """For each image, its `k` likeliest labels."""
        threshold = self.default_threshold if reject_unfamiliar is None else reject_unfamiliar
        probabilities = self(features.to(self.model.device)).cpu()
        is_rejected = probabilities.argmax(1) == len(self.naming.labels)
        if threshold:
            is_rejected |= self.familiarity(features).cpu() < threshold
        # Of equal ones the first leads, as in the ONNX file's argmax.
        confidences, places = probabilities[:, :-1].clamp(max=1).sort(descending=True, stable=True)
        rows = zip(confidences[:, :k].tolist(), places[:, :k].tolist(), is_rejected.tolist(), strict=True)
        return [
            [
                self.answer(-1 if rejected or confidence < reject_below else place, confidence)
                for confidence, place in zip(*row, strict=True)
            ]
            for *row, rejected in rows
        ]

    @property
    def default_threshold(self) -> float:
        return 0.0 if self.recognition is None else UNFAMILIAR

    def answer(self, place: int, confidence: float) -> Answer:
        """For a place in `naming.labels`, or -1."""
        if place < 0:
            return Answer("", REJECTED, confidence)
        return Answer(self.naming.labels[place], self.naming.kind(place), confidence)


def chunks(rows: Tensor, model: Model) -> Iterator[Tensor]:
    """On the model's device. The logits of all ImageNet would not fit at once."""
    size = 8192 if model.device.type == "cuda" else 1024
    return (chunk.to(model.device, non_blocking=model.device.type == "cuda") for chunk in rows.split(size))


def agnostic_logits(model: Model, whitened: Tensor, config: Config) -> Tensor:
    """The one predictor's logits for each head: [N, D] -> [H, N, Cb + Cn]."""
    if model.readout is not None:
        heads = model.experts.num_heads if isinstance(model, ModelWithHeads) else 1
        return model.readout(normalize(whitened, dim=-1)).expand(heads, -1, -1)
    assert isinstance(model, ModelWithHeads)
    architecture, batch_weight = config.architecture, config.prediction.batch_expert_weight
    experts = architecture.class_experts + architecture.batch_experts * batch_weight
    return Scores.of(model.experts, whitened, batch_weight).joint / (config.objective.temperature * experts)


def check_thresholds(reject_below: float, reject_unfamiliar: float | None) -> None:
    for flag, value in ("--reject-below", reject_below), ("--reject-unfamiliar", reject_unfamiliar):
        if value is not None and not 0 <= value <= 1:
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
