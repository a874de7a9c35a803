"""Exact nearest neighbours by cosine."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

_CHUNK = 256


def nearest(units: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For unit rows [N, D], the cosines and the numbers of each one's nearest rows, itself among them.

    Both are [N, at most count], nearest first, on the CPU.
    """
    count = min(count, len(units))
    cosines, neighbours = torch.empty(len(units), count), torch.empty(len(units), count, dtype=torch.long)
    for start in range(0, len(units), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        cosines[chunk], neighbours[chunk] = (units[chunk] @ units.T).topk(count)
    return cosines, neighbours


def graph_neighbours(features: Tensor, count: int, classes: int) -> Tensor:
    """[N, at most count]: the nearest rows once the features are centred. Never more than half an average class."""
    units = normalize(features - features.mean(0), dim=-1)
    return nearest(units, min(count, max(2, len(units) // (2 * classes))))[1]
