"""How like its classes a picture is, by distance in the features. A classifier's confidence cannot say that."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from comex_fast.discovery.communities import FREE
from comex_fast.discovery.groups import group_sums, renumbered
from comex_fast.discovery.space import Space

_QUANTILES = 200
_FOLDS = 5
_ENOUGH_SCORES = 1000


class Centres(nn.Module):
    """The classes' centres in a space. Features [N, D] -> their cosines with each, [N, classes]."""

    origin: Tensor
    matrix: Tensor
    centres: Tensor

    def __init__(self, origin: Tensor, matrix: Tensor, centres: Tensor) -> None:
        super().__init__()
        for name, value in {"origin": origin, "matrix": matrix, "centres": centres}.items():
            self.register_buffer(name, value)

    @classmethod
    def of(cls, space: Space, features: Tensor, labels: np.ndarray) -> "Centres":
        """They are in the order of the labels. Rows with a negative label are left out."""
        units = space.place(features)[torch.from_numpy(labels >= 0)]
        return Centres(*space, normalize(group_sums(units, renumbered(labels[labels >= 0])), dim=-1))

    @property
    def space(self) -> Space:
        return Space(self.origin, self.matrix)

    def cosines(self, features: Tensor) -> Tensor:
        return self.space.place(features) @ self.centres.T


class Familiarity(Centres):
    """Features [N, D] -> [N]: the share of the classes' own new pictures that lie farther from every centre."""

    quantiles: Tensor

    def __init__(self, origin: Tensor, matrix: Tensor, centres: Tensor, quantiles: Tensor) -> None:
        super().__init__(origin, matrix, centres)
        self.register_buffer("quantiles", quantiles)

    @classmethod
    def fit(cls, features: Tensor, given: np.ndarray, labels: np.ndarray) -> Self:
        """From each row's given class or FREE, and its class now, which is negative for none.

        A picture lies nearer to a centre and a space that were fitted to it. So the quantiles come from folds of the
        pictures, each scored by a fit to the others.
        """
        rng, scores = np.random.default_rng(0), list[np.ndarray]()
        # Equal rows share a fold.
        contents = np.unique(features[:, :16].numpy(), axis=0, return_inverse=True)[1].ravel()
        folds = rng.permutation(contents.max() + 1)[contents] % _FOLDS
        for fold in range(_FOLDS):
            is_held = (folds == fold) & (labels >= 0) & np.isin(labels, labels[folds != fold])
            if is_held.any() and (folds != fold).sum() > 1 and sum(map(len, scores)) < _ENOUGH_SCORES:
                others = _centres(features[folds != fold], given[folds != fold], labels[folds != fold], rng)
                scores.append(others.cosines(features[is_held]).amax(1).numpy())
        shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        # With no class of two pictures, nothing says how far a class reaches, and all pictures count as familiar.
        quantiles = np.quantile(np.concatenate(scores or [np.full(1, -2.0)]), shares, method="weibull")
        if len(scores) == 1 and len(scores[0]) >= _ENOUGH_SCORES:  # With so many pictures, that fold's space will do.
            whole = Centres.of(others.space, features, labels)
        else:
            whole = _centres(features, given, labels, rng)
        return cls(*whole.space, whole.centres, torch.tensor(quantiles, dtype=torch.float32))

    def forward(self, features: Tensor) -> Tensor:
        return (self.cosines(features).amax(1, keepdim=True) > self.quantiles).float().mean(1)


def _centres(features: Tensor, given: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Centres:
    numbered = np.full(len(given), FREE)
    numbered[given != FREE] = renumbered(given[given != FREE])
    return Centres.of(Space.fit(features, numbered, rng), features, labels)
