"""Nearest neighbours by cosine."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

_CHUNK, _CELLS_ON_A_CARD = 256, 2**27
_ROWS_IN_A_CELL, _FEWEST_CELLS, _CELL_ROUNDS = 500, 10, 3


def nearest(units: Tensor, count: int, queries: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """For unit rows [N, D], the cosines and the numbers of each one's nearest rows, itself among them.

    Both are [N, at most count], nearest first, on the CPU. With `queries`, they have a row for each of those instead.
    """
    cosines, neighbours = nearest_there(units, count, queries)
    return cosines.cpu(), neighbours.cpu()


def nearest_there(units: Tensor, count: int, queries: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """As `nearest`, on the rows' own device."""
    count, queries = min(count, len(units)), units if queries is None else queries
    shape, rows = (len(queries), count), _CHUNK if units.is_cpu else max(_CHUNK, _CELLS_ON_A_CARD // len(units))
    cosines, neighbours = units.new_empty(shape, dtype=torch.float32), units.new_empty(shape, dtype=torch.long)
    for start in range(0, len(queries), rows):
        chunk = slice(start, start + rows)
        cosines[chunk], neighbours[chunk] = (queries[chunk] @ units.T).topk(count)
    return cosines, neighbours


def nearby(units: Tensor, count: int, searched: int = 6) -> tuple[Tensor, Tensor]:
    """As `nearest`, in about linear time, and on the CPU. It is exact up to some thousand rows.

    k-means cuts a larger set into cells, and each row looks only in the `searched` cells with the nearest centres.
    """
    if (cells := len(units) // _ROWS_IN_A_CELL) < _FEWEST_CELLS:
        return nearest(units, count)
    centres = units[:: len(units) // cells][:cells]
    for _ in range(_CELL_ROUNDS):
        centres = normalize(centres.index_add(0, (units @ centres.T).argmax(1), units), dim=-1)
    chosen = (units @ centres.T).topk(searched).indices
    cosines = torch.full((len(units), searched, count), -torch.inf)
    neighbours = torch.zeros(cosines.shape, dtype=torch.long)
    for cell in chosen[:, 0].unique():
        members, (askers, ranks) = torch.where(chosen[:, 0] == cell)[0], torch.where(chosen == cell)
        own, places = nearest(units[members], count, units[askers])
        cosines[askers, ranks, : own.shape[1]], neighbours[askers, ranks, : own.shape[1]] = own, members[places]
    cosines, best = cosines.flatten(1).topk(count)
    neighbours = neighbours.flatten(1).gather(1, best)
    if (lacking := cosines[:, -1].isinf()).any():  # Their cells are nearly empty.
        cosines[lacking], neighbours[lacking] = nearest(units, count, units[lacking])
    return cosines, neighbours


def nearby_others(units: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `nearby`, without each row itself."""
    return _without(torch.arange(len(units)), *nearby(units, 1 + count))


def nearest_others(units: Tensor, count: int, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """As `nearest` without each row itself, for all rows or for these."""
    own = torch.arange(len(units)) if rows is None else rows
    return _without(own, *nearest(units, 1 + count, None if rows is None else units[rows]))


def _without(own: Tensor, cosines: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    own_last = (neighbours == own[:, None]).to(torch.int8).argsort(dim=1, stable=True)  # A copy can come before it.
    return cosines.gather(1, own_last[:, :-1]), neighbours.gather(1, own_last[:, :-1])


def graph_neighbours(features: Tensor, count: int, classes: int) -> Tensor:
    """[N, at most count]: the nearest rows once the features are centred."""
    units = normalize(features - features.mean(0), dim=-1)
    return nearest(units, graph_degree(len(units), count, classes))[1]


def graph_degree(rows: int, count: int, classes: int) -> int:
    """`count` neighbours, but never more than half an average class."""
    return min(count, max(2, rows // (2 * classes)))
