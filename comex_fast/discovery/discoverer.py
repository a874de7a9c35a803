"""Class discovery as a scikit-learn estimator: features and partial labels in, classes out."""

import copy
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from comex_fast.discovery.communities import FREE
from comex_fast.discovery.familiarity import Centres
from comex_fast.discovery.search import NO_CLASS, search

_TEMPERATURE = 0.05


class Discoverer(BaseEstimator):
    """Gives unlabelled rows a known class, a new one or none. Rows are compared by direction, as embeddings are.

    Args:
        num_novel_classes: The number of new classes, or "auto" to estimate it.
        random_state: A seed, a `RandomState`, or None.

    Attributes:
        labels_: [N]: `y`'s own values for known classes, higher numbers for new ones, and -1 for rows of no class.
        num_novel_classes_: The number of new classes. They are numbered from the largest to the smallest.
        classes_: Every label but -1, in the order of `predict_proba`'s columns.
        centres_: The space and the classes' centres, as a torch module.
    """

    def __init__(self, num_novel_classes: int | Literal["auto"] = "auto", random_state: Any = 0) -> None:
        self.num_novel_classes = num_novel_classes
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """X [N, D], and whole numbers y [N] that are -1 where a row is unlabelled. Without `y`, all are."""
        checks: dict[str, Any] = {"dtype": np.float32, "ensure_min_samples": 2}
        if y is None:
            features = validate_data(self, _array(X), **checks)
            y = np.full(len(features), -1)
        else:
            features, y = validate_data(self, _array(X), _array(y), **checks)
        known, given = _known_classes(y)
        count = self._count(int((given == FREE).sum()), len(known))
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))

        rows = _tensor(features)
        found = search(rows, given, count, rng)
        self.num_novel_classes_ = int(found.labels.max()) + 1 - len(known)
        self.classes_ = np.concatenate([known, known.max(initial=-1) + 1 + np.arange(self.num_novel_classes_)])
        self.labels_ = np.where(found.labels == NO_CLASS, -1, self.classes_[found.labels])
        self.centres_ = Centres.of(found.space, rows, found.labels)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X, y).labels_

    def predict(self, X: Any) -> np.ndarray:
        """The class with the nearest centre, however far that is. `score_samples` says how far."""
        nearest = self._cosines(X).argmax(1)
        return self.classes_[nearest.numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, classes]: a softmax of the cosines with the centres. It is not calibrated."""
        return (self._cosines(X) / _TEMPERATURE).softmax(1).numpy()

    def score_samples(self, X: Any) -> np.ndarray:
        """[N]: the cosine with the nearest centre, so higher is more like the classes that it has seen."""
        return self._cosines(X).amax(1).numpy()

    def _cosines(self, rows: Any) -> Tensor:
        check_is_fitted(self)
        features = _tensor(validate_data(self, _array(rows), dtype=np.float32, reset=False))
        # In float64, a row's answer does not depend on the others in its batch.
        return copy.deepcopy(self.centres_).double().cosines(features.double())

    def _count(self, unlabelled: int, classes: int) -> int | None:
        count, least = self.num_novel_classes, 0 if classes else 1
        if isinstance(count, str) and count == "auto":
            return None
        if not (isinstance(count, Integral) and least <= count <= unlabelled):
            raise ValueError(
                f"num_novel_classes must be 'auto', or from {least} to the {unlabelled} unlabelled rows, not {count!r}"
            )
        return int(count)


def _known_classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The known labels in order, and each row's place among them or FREE."""
    if y.dtype.kind not in "iuf" or (y % 1).any() or y.min() < -1:
        raise ValueError("Unknown label type: y must hold whole numbers, from 0 for classes and -1 for unlabelled rows")
    y = y.astype(np.int64)
    known = np.unique(y[y >= 0])
    return known, np.where(y >= 0, np.searchsorted(known, y), FREE)


def _array(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    return (values.float() if values.is_floating_point() else values).detach().cpu().numpy()


def _tensor(features: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(features, requirements=["C", "W"]))
