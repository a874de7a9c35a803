"""The images that a run was given, by their content, and how they differ from those that are there now."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np

from comex_fast.data.file_names import pack_names, unpack_names
from comex_fast.data.images import Named
from comex_fast.data.task import Task
from comex_fast.discovery.matching import best_pairs, count_pairs
from comex_fast.errors import InputError, some_of

# An image's role is its base class, or one of these.
UNLABELLED, HELD_OUT, LEFT_OUT = -1, -2, -3


@dataclass(frozen=True)
class Manifest:
    """The labelled images come first and the unlabelled ones next, each in their training order."""

    names: list[str]
    digests: np.ndarray
    roles: np.ndarray

    @classmethod
    def of(cls, task: Task, left_out: frozenset[Named] = frozenset()) -> Self:
        """`left_out` are files that the release which began the run could not read."""
        trained, skipped = np.concatenate([task.base, task.novel]), sorted(left_out)
        held_out = np.flatnonzero(~np.isin(np.arange(len(task.images)), np.concatenate([trained, task.copies])))
        rows = np.concatenate([trained, held_out])
        other_roles = np.repeat([UNLABELLED, HELD_OUT, LEFT_OUT], [len(task.novel), len(held_out), len(skipped)])
        return cls(
            [task.images.file_name(row) for row in rows.tolist()] + [name for name, _ in skipped],
            np.concatenate([task.images.digests[rows], np.array([digest for _, digest in skipped], np.int64)]),
            np.concatenate([task.base_labels, other_roles]),
        )

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        return cls(unpack_names(arrays["names"]), arrays["digests"], arrays["roles"])

    def as_arrays(self) -> dict[str, np.ndarray]:
        return {"names": pack_names(self.names).copy(), "digests": self.digests, "roles": self.roles}

    @property
    def left_out(self) -> frozenset[Named]:
        return frozenset((self.names[row], int(self.digests[row])) for row in np.flatnonzero(self.roles == LEFT_OUT))

    def trains_like(self, other: Self, in_order: bool = True) -> bool:
        """Whether both train on the same images with the same labels."""
        own, others = self._trained(), other._trained()
        if not in_order:
            own, others = own[:, np.lexsort(own)], others[:, np.lexsort(others)]
        return np.array_equal(own, others)

    def pile_places(self, digests: np.ndarray) -> np.ndarray:
        """Each of these images' place among the unlabelled ones, or -1."""
        pile = self.digests[self.roles == UNLABELLED]
        if np.array_equal(pile, digests):
            return np.arange(len(pile))
        place_of = {digest: place for place, digest in enumerate(pile.tolist())}
        return np.array([place_of.get(digest, -1) for digest in digests.tolist()], np.int64)

    def class_places(self, own_names: list[str], task: Task) -> np.ndarray:
        """For each of the task's classes, its number here. A class is known by its images, and failing that by name."""
        names = task.base_names
        if names == own_names and self.trains_like(type(self).of(task)):
            return np.arange(len(names))
        role_of = dict(zip(self.digests.tolist(), self.roles.tolist(), strict=True))
        roles = np.array([role_of.get(digest, UNLABELLED) for digest in task.images.digests[task.base].tolist()])
        shared = count_pairs(task.base_labels[roles >= 0], roles[roles >= 0], (len(names), len(own_names)))
        evidence = shared + 0.5 * np.equal.outer(names, own_names)
        places = {row: column for row, column in zip(*best_pairs(evidence), strict=True) if evidence[row, column]}
        new = [f"{name} is new" for row, name in enumerate(names) if row not in places]
        gone = [f"{name} is gone" for column, name in enumerate(own_names) if column not in places.values()]
        if new or gone:
            raise InputError(f"the classes are not those that the run was trained on: {some_of(new + gone)}")
        return np.array([places[row] for row in range(len(names))])

    def changes(self, now: Self) -> str:
        """What has happened to the images, by their names."""
        gone, new = self._lacking_in(now), now._lacking_in(self)
        edited = gone & new
        role_of = dict(zip(self.digests.tolist(), self.roles.tolist(), strict=True))
        relabelled = Counter(
            name
            for name, digest, role in zip(now.names, now.digests.tolist(), now.roles.tolist(), strict=True)
            if role != role_of.get(digest, role) and min(role, role_of[digest]) >= UNLABELLED
        )
        kinds = {"changed": edited, "added": new - edited, "removed": gone - edited, "relabelled": relabelled}
        parts = [f"{names.total():,} {kind} ({some_of(sorted(names))})" for kind, names in kinds.items() if names]
        return "; ".join(parts) or "files or classes were renamed or moved, which changes their order"

    def _trained(self) -> np.ndarray:
        """[2, n]: the training images' digests and roles."""
        return np.stack([self.digests, self.roles])[:, self.roles >= UNLABELLED]

    def _lacking_in(self, other: Self) -> Counter[str]:
        """The names of the images whose content the other has not, or not as often."""
        spare = Counter(other.digests[other.roles != LEFT_OUT].tolist())
        lacking = Counter[str]()
        for row in np.flatnonzero(self.roles != LEFT_OUT).tolist():
            spare[int(self.digests[row])] -= 1
            if spare[int(self.digests[row])] < 0:
                lacking[self.names[row]] += 1
        return lacking
