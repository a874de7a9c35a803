"""Chooses among an op's tilings by a shipped table, so that no clock has a say. `python -m bench.tiles` updates it."""

import csv
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from torch import Tensor

from comex_kernels.fused.launch import architecture

TABLE = Path(__file__).with_name("tiles.csv")
MOST_CANDIDATES = 4
_LARGEST_RATIO = 4
Tiling = TypeVar("Tiling", bound=tuple)


class Entry(NamedTuple):
    """A row of the table. The shape and the tiling are words with spaces between them."""

    generation: str
    op: str
    shape: str
    tiling: str


_pins: list[tuple[int, list[Entry]]] = []


@contextmanager
def pinned(position: int) -> Iterator[list[Entry]]:
    """Within this block each op takes its candidate at this position, or its last. The list collects the choices."""
    _pins.append((position, []))
    try:
        yield _pins[-1][1]
    finally:
        _pins.pop()


def choose(op: str, shape: tuple[int, ...], candidates: Sequence[Tiling], tensor: Tensor) -> Tiling:
    """The table's tiling for the nearest shape on this generation of cards, or else the first candidate."""
    generation = f"sm_{architecture(tensor)}"
    if not _pins:
        return _looked_up(generation, op, shape, tuple(candidates))
    position, choices = _pins[-1]
    tiling = candidates[min(position, len(candidates) - 1)]
    choices.append(Entry(generation, op, _spelt(shape), _spelt(tiling)))
    return tiling


def entries() -> list[Entry]:
    with TABLE.open(newline="") as file:
        return [Entry(**row) for row in csv.DictReader(file)]


@cache
def _looked_up(generation: str, op: str, shape: tuple[int, ...], candidates: tuple[Tiling, ...]) -> Tiling:
    def distance(entry: Entry) -> float:
        return max(abs(math.log(int(size) / own)) for size, own in zip(entry.shape.split(), shape, strict=True))

    by_name = {_spelt(tiling): tiling for tiling in candidates}
    fitting = [entry for entry in entries() if entry[:2] == (generation, op) and entry.tiling in by_name]
    near = [entry for entry in fitting if distance(entry) <= math.log(_LARGEST_RATIO)]
    return by_name[min(near, key=distance).tiling] if near else candidates[0]


def _spelt(values: tuple) -> str:
    return " ".join(map(str, values))
