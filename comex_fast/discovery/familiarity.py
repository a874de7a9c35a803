"""How like its classes a picture is, by distance in the features. A classifier's confidence cannot say that."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from comex_fast.discovery.groups import group_sums, renumbered
from comex_fast.discovery.space import Space

_QUANTILES = 200
_CHUNK = 4096


class Familiarity(nn.Module):
    """Features [N, D] -> [N]: the share of the training images that are farther from every class's centre than each."""

    origin: Tensor
    matrix: Tensor
    centres: Tensor
    quantiles: Tensor

    def __init__(self, origin: Tensor, matrix: Tensor, centres: Tensor, quantiles: Tensor) -> None:
        super().__init__()
        for name, value in {"origin": origin, "matrix": matrix, "centres": centres, "quantiles": quantiles}.items():
            self.register_buffer(name, value)

    @classmethod
    def fit(cls, space: Space, features: Tensor, labels: np.ndarray) -> Self:
        """The centres are in the order of the labels. Rows with a negative label are left out."""
        units, groups = space.place(features)[torch.from_numpy(labels >= 0)], renumbered(labels[labels >= 0])
        totals, nearest = group_sums(units, groups), []
        centres = normalize(totals, dim=-1)
        for rows, own in zip(units.split(_CHUNK), torch.tensor(groups).split(_CHUNK), strict=True):
            # A later picture has no part in its class's centre, so a training image is judged without its own.
            without_itself = (rows * normalize(totals[own] - rows, dim=-1)).sum(1, keepdim=True)
            nearest.append((rows @ centres.T).scatter(1, own[:, None], without_itself).amax(1))
        quantiles = np.quantile(torch.cat(nearest).numpy(), (np.arange(_QUANTILES) + 0.5) / _QUANTILES)
        return cls(*space, centres, torch.tensor(quantiles, dtype=torch.float32))

    @property
    def space(self) -> Space:
        return Space(self.origin, self.matrix)

    def cosines(self, features: Tensor) -> Tensor:
        """[N, classes]"""
        return self.space.place(features) @ self.centres.T

    def forward(self, features: Tensor) -> Tensor:
        return (self.cosines(features).amax(1, keepdim=True) > self.quantiles).float().mean(1)
