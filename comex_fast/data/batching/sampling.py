"""Which images each step takes. All of it follows from the seed and the step, so a run resumes by counting."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from comex_fast.data.task import Task
from comex_fast.errors import InputError
from comex_fast.settings.groups import Schedule


class Draw(NamedTuple):
    """One step's global batch."""

    epoch: int
    rows: np.ndarray
    """[Nb + Nn], base rows first."""
    labels: np.ndarray
    """[Nb]"""
    places: np.ndarray
    """[Nn] in the task's novel rows."""
    indices: np.ndarray
    """[Nb + Nn]: each row's place among the images that the caller gave."""
    rng: np.random.Generator
    """For this step's augmentation."""

    def facts(self, order: np.ndarray | None = None) -> list[np.ndarray]:
        """The labels, places, indices and epoch, for the rows in an `order` that keeps the base rows first."""
        order = np.arange(len(self.rows)) if order is None else order
        base, novel = order[: len(self.labels)], order[len(self.labels) :] - len(self.labels)
        return [self.labels[base], self.places[novel], self.indices[order], np.array(self.epoch)]

    @property
    def sets(self) -> list[tuple[int, np.ndarray]]:
        """Where the base rows and the novel rows start, with those rows."""
        count = len(self.labels)
        return [(0, self.rows[:count]), (count, self.rows[count:])]


@dataclass(frozen=True)
class Sampler:
    task: Task
    base_rows: int
    novel_rows: int
    steps_per_epoch: int
    seed: tuple[int, int]

    @classmethod
    def for_pretraining(cls, task: Task, schedule: Schedule, ranks: int) -> Self:
        rows = _batch_rows(schedule.batch_size, len(task.base), ranks)
        return cls(task, rows, 0, len(task.base) // rows, (schedule.seed, 0))

    @classmethod
    def for_discovery(cls, task: Task, schedule: Schedule, ranks: int, by_novel_set: bool = False) -> Self:
        base, novel = len(task.base), len(task.novel)
        rows = _batch_rows(schedule.batch_size, base + novel, ranks)
        wanted = round(rows * (schedule.base_share or base / (base + novel)))
        # Both sets get a row, and neither more rows than it has images.
        base_rows = min(max(wanted, 1, rows - novel), rows - 1, base)
        steps = base // base_rows if schedule.base_share and not schedule.as_in_gcd else (base + novel) // rows
        if by_novel_set:
            steps = novel // (rows - base_rows)
        return cls(task, base_rows, rows - base_rows, steps, (schedule.seed, 1))

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        """Steps `start` up to `stop`, counted from the beginning of the phase."""
        for step in range(start, stop):
            epoch, position = divmod(step, self.steps_per_epoch)
            if step == start or position == 0:
                rng = np.random.default_rng([*self.seed, 0, epoch])
                base = _passes(rng, len(self.task.base), self.base_rows, self.steps_per_epoch)
                novel = _passes(rng, len(self.task.novel), self.novel_rows, self.steps_per_epoch)
            rows = np.concatenate([self.task.base[base[position]], self.task.novel[novel[position]]])
            facts = self.task.base_labels[base[position]], novel[position], self.task.indices[rows]
            yield Draw(epoch, rows, *facts, np.random.default_rng([*self.seed, 1, step]))


def _batch_rows(batch_size: int, images: int, ranks: int) -> int:
    if batch_size % ranks:
        raise InputError(f"--batch-size {batch_size} must be a multiple of the {ranks} processes")
    if images < ranks:
        raise InputError(f"{images} training images are too few for {ranks} processes")
    return min(batch_size, images // ranks * ranks)


def _passes(rng: np.random.Generator, count: int, rows: int, steps: int) -> np.ndarray:
    """[steps, rows] from as many shuffles of range(count) as that takes. No batch holds an image twice."""
    if rows == 0:
        return np.zeros((steps, 0), np.int64)
    per_pass = count // rows
    shuffles = [rng.permutation(count)[: per_pass * rows] for _ in range(-(-steps // per_pass))]
    return np.concatenate(shuffles).reshape(-1, rows)[:steps]
