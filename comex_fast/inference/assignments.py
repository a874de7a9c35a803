"""assignments.csv: the label of each unlabelled image of a run."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from comex_fast.inference.naming import Naming
from comex_fast.inference.predictor import REJECTED, Answer, Predictor, write_answers
from comex_fast.runs.edits import keeping_edits
from comex_fast.runs.pile import Pile


class Assigned(NamedTuple):
    places: np.ndarray
    """In the naming's labels, or -1 for an image of no class."""
    confidences: np.ndarray

    @classmethod
    def by_model(cls, predictor: Predictor, features: Tensor, is_stray: np.ndarray) -> Self:
        confidences, places = (part.numpy() for part in predictor.choose(features))
        return cls(np.where(is_stray, -1, places), confidences)

    @classmethod
    def by_groups(cls, naming: Naming, pile: Pile, probabilities: Tensor) -> Self:
        """A refinement's word stands, and the classifier's `probabilities` [N, groups] only give the confidence."""
        label_of = torch.tensor(naming.label_of)
        merged = probabilities.new_zeros(len(pile), len(naming.labels)).index_add_(1, label_of, probabilities).numpy()
        places = np.where(pile.groups < 0, -1, label_of.numpy()[pile.groups.clip(0)])
        confidences = np.where(places < 0, merged.max(1), merged[np.arange(len(pile)), places])
        return cls(places, np.where(pile.is_corrected, 1, confidences.clip(0, 1)))

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(self.places[chosen], self.confidences[chosen])

    def count_novel(self, naming: Naming) -> int:
        return len(np.unique(self.places[self.places >= naming.num_base]))

    def write(self, path: Path, names: list[str], naming: Naming) -> None:
        def answer(place: int, confidence: float) -> list[Answer]:
            label, kind = ("", REJECTED) if place < 0 else (naming.labels[place], naming.kind(place))
            return [Answer(label, kind, confidence)]

        with keeping_edits(path):
            write_answers(path, zip(names, map(answer, self.places.tolist(), self.confidences.tolist()), strict=True))
