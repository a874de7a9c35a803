"""Which images each step takes. All of it follows from the seed and the step, so a run resumes by counting."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from comex_fast.config import Schedule
from comex_fast.data.task import Task
from comex_fast.errors import InputError


class Draw(NamedTuple):
    """One step's global batch."""

    epoch: int
    rows: np.ndarray
    """[Nb + Nn], base rows first."""
    labels: np.ndarray
    """[Nb]. For stored targets, each novel row's place in the novel set follows."""
    rng: np.random.Generator
    """For this step's augmentation."""
    base_rows: int
    indices: np.ndarray | None = None
    """[Nb + Nn] for a caller's own functions: each row's place among the images that the caller gave."""

    def labels_in(self, order: np.ndarray) -> np.ndarray:
        """For the rows in this order, which keeps the base rows first. Any `indices` follow, and then the epoch."""
        labels = self.labels[order[: len(self.labels)]]
        return labels if self.indices is None else np.concatenate([labels, self.indices[order], [self.epoch]])

    @property
    def sets(self) -> list[tuple[int, np.ndarray]]:
        """Where the base rows and the novel rows start, with those rows."""
        return [(0, self.rows[: self.base_rows]), (self.base_rows, self.rows[self.base_rows :])]


@dataclass(frozen=True)
class Sampler:
    task: Task
    base_rows: int
    novel_rows: int
    steps_per_epoch: int
    seed: tuple[int, int]
    has_stored_targets: bool = False
    tells_rows: bool = False

    @classmethod
    def for_pretraining(cls, task: Task, schedule: Schedule, ranks: int) -> Self:
        rows = _batch_rows(schedule.batch_size, len(task.base), ranks)
        return cls(task, rows, 0, len(task.base) // rows, (schedule.seed, 0))

    @classmethod
    def for_discovery(cls, task: Task, schedule: Schedule, ranks: int, has_stored_targets: bool = False) -> Self:
        base, novel = len(task.base), len(task.novel)
        rows = _batch_rows(schedule.batch_size, base + novel, ranks)
        wanted = round(rows * (schedule.base_share or base / (base + novel)))
        # Both sets get a row, and neither more rows than it has images.
        base_rows = min(max(wanted, 1, rows - novel), rows - 1, base)
        steps = base // base_rows if schedule.base_share and not schedule.as_simgcd else (base + novel) // rows
        if has_stored_targets:
            steps = novel // (rows - base_rows)
        return cls(task, base_rows, rows - base_rows, steps, (schedule.seed, 1), has_stored_targets)

    def draws(self, start: int, stop: int) -> Iterator[Draw]:
        """Steps `start` up to `stop`, counted from the beginning of the phase."""
        for step in range(start, stop):
            epoch, position = divmod(step, self.steps_per_epoch)
            if step == start or position == 0:
                rng = np.random.default_rng([*self.seed, 0, epoch])
                base = _passes(rng, len(self.task.base), self.base_rows, self.steps_per_epoch)
                novel = _passes(rng, len(self.task.novel), self.novel_rows, self.steps_per_epoch)
            rows = np.concatenate([self.task.base[base[position]], self.task.novel[novel[position]]])
            labels = self.task.base_labels[base[position]]
            if self.has_stored_targets:
                labels = np.concatenate([labels, novel[position]])
            indices = self.task.indices[rows] if self.tells_rows else None
            yield Draw(epoch, rows, labels, np.random.default_rng([*self.seed, 1, step]), self.base_rows, indices)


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
