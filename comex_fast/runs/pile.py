"""A run's photos with their features. A run on a user's photos stores this, and so is reviewed without its encoder."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from comex_fast.data.decoding.probing import holds
from comex_fast.data.file_names import pack_names, unpack_names
from comex_fast.data.images import Images
from comex_fast.data.task import UNKNOWN
from comex_fast.discovery.communities import FREE
from comex_fast.errors import some_of

NO_CLASS, DISCARDED = -1, -2
_FLAGS = ("is_corrected", "is_added", "is_waiting", "is_copy")
# What follows a photo when the pile is read from its folders again.
_HISTORY = ("first_groups", "groups", "is_corrected", "is_added", "is_waiting")


@dataclass(frozen=True)
class Pile:
    """The labelled training photos and the unlabelled ones. A group is a base class, or a cluster after those."""

    paths: list[str]
    digests: np.ndarray
    features: np.ndarray
    known: np.ndarray
    """A labelled photo's class, or FREE."""
    truth: np.ndarray
    """It is only scored against."""
    first_groups: np.ndarray
    """Where each photo was put when it entered the run, which may be NO_CLASS. The journal says what happened next."""
    groups: np.ndarray
    """Where it was when the results were last written, which may also be DISCARDED."""
    is_corrected: np.ndarray
    is_added: np.ndarray
    """Whether `refine --add` brought it."""
    is_waiting: np.ndarray
    """Whether it came after training, and has yet to be given its first group."""
    is_copy: np.ndarray
    """Whether it is an unlabelled file with a labelled one's content, and so has that label."""

    @classmethod
    def of(cls, images: Images, features: Tensor, groups: np.ndarray, **columns: np.ndarray) -> Self:
        """Unlabelled photos without a history, but for what `columns` say."""
        flags = {name: np.zeros(len(images), bool) for name in _FLAGS}
        blank = {"known": np.full(len(images), FREE), "truth": np.full(len(images), UNKNOWN), **flags}
        return cls(
            images.paths, images.digests, features.numpy(), first_groups=groups, groups=groups, **blank | columns
        )

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        arrays.setdefault("is_copy", np.zeros(len(arrays["known"]), bool))  # Format 1 lacks it.
        pile = cls(unpack_names(arrays.pop("paths")), **arrays)
        return pile.with_copies_of(pile.digests[~pile.is_free], pile.known[~pile.is_free])

    def as_tensors(self) -> dict[str, Tensor]:
        return {
            name: torch.tensor(array) for name, array in (self._arrays() | {"paths": pack_names(self.paths)}).items()
        }

    def __len__(self) -> int:
        return len(self.paths)

    def __add__(self, other: Self) -> Self:
        arrays = {name: np.concatenate([own, getattr(other, name)]) for name, own in self._arrays().items()}
        return type(self)(self.paths + other.paths, **arrays)

    @property
    def is_free(self) -> np.ndarray:
        return self.known == FREE

    def take(self, chosen: np.ndarray) -> Self:
        """By a mask."""
        if chosen.all():
            return self
        paths = [self.paths[row] for row in np.flatnonzero(chosen).tolist()]
        return type(self)(paths, **{name: array[chosen] for name, array in self._arrays().items()})

    def with_copies_of(self, digests: np.ndarray, labels: np.ndarray) -> Self:
        """With each unlabelled file that has one of these labelled photos' content in that photo's class."""
        label_of = dict(zip(digests.tolist(), labels.tolist(), strict=True))
        given = np.array([label_of.get(digest, FREE) for digest in self.digests.tolist()], np.int64)
        is_copy = self.is_free & (given != FREE)
        return replace(
            self,
            first_groups=np.where(is_copy, given, self.first_groups),
            groups=np.where(is_copy & ~self.is_corrected, given, self.groups),
            is_waiting=self.is_waiting & ~is_copy,
            is_copy=self.is_copy | is_copy,
        )

    def continuing(self, earlier: Self) -> Self:
        """With the history that `earlier` has of each unlabelled photo, and with its other ones after them.

        One is let go only if its content is still in the run.
        """
        earlier = earlier.take(earlier.is_free)
        row_of = {digest: row for row, digest in enumerate(earlier.digests.tolist())}
        rows = np.array([row_of.get(digest, -1) for digest in self.digests.tolist()], np.int64)
        is_old = (rows >= 0) & self.is_free & ~self.is_copy
        columns = {name: np.where(is_old, getattr(earlier, name)[rows], getattr(self, name)) for name in _HISTORY}
        own = set(zip(self.paths, self.digests.tolist(), strict=True))
        is_elsewhere = np.array([pair not in own for pair in zip(earlier.paths, earlier.digests.tolist(), strict=True)])
        is_added_file = earlier.is_added & ~earlier.are_missing() & ~np.isin(earlier.paths, self.paths)
        staying = earlier.take(is_elsewhere & (is_added_file | ~np.isin(earlier.digests, self.digests)))
        staying = staying._set_aside(np.flatnonzero(np.isin(staying.paths, self.paths)).tolist())
        return replace(self, **columns) + replace(staying, truth=np.full(len(staying), UNKNOWN))

    def found_among(self, images: Images) -> Self:
        """With each photo that its own path no longer holds at the path of one of these that has its content."""
        own_places, digests = list(map(os.path.realpath, self.paths)), self.digests.tolist()
        content_at = dict(zip(map(os.path.realpath, images.paths), images.digests.tolist(), strict=True))
        is_replaced = [content_at.get(place, own) != own for place, own in zip(own_places, digests, strict=True)]
        is_away = self.are_missing() | is_replaced
        for row in np.flatnonzero(~is_away & np.isin(self.digests, images.digests)).tolist():
            if own_places[row] not in content_at and os.path.isabs(self.paths[row]):  # noqa: PTH117
                is_away[row] = not holds(self.paths[row], digests[row])

        taken, places = {own_places[row] for row in np.flatnonzero(~is_away)}, defaultdict(list)
        for path, digest in zip(images.paths, images.digests.tolist(), strict=True):
            if os.path.realpath(path) not in taken:
                places[digest].append(path)
        paths, lost = list(self.paths), []
        for row in np.flatnonzero(is_away).tolist():
            if found := places[digests[row]]:
                name = os.path.basename(paths[row])  # noqa: PTH119 (a hot path)
                paths[row] = next((path for path in found if path.endswith(os.sep + name)), found[0])
                found.remove(paths[row])
            elif is_replaced[row]:
                lost.append(row)
        return replace(self, paths=paths)._set_aside(lost)

    def _set_aside(self, rows: list[int]) -> Self:
        """Other photos have taken these ones' paths. Each gets a path that no file has, until it is found again."""
        paths, taken = list(self.paths), set(self.paths)
        for row in rows:
            file = Path(paths[row])
            aside = (str(file.parent / f"(replaced {number})" / file.name) for number in count(1))
            paths[row] = next(path for path in aside if path not in taken)
            taken.add(paths[row])
        return replace(self, paths=paths)

    def are_missing(self) -> np.ndarray:
        """For each photo, whether its file is gone. An item of a Dataset has a relative name, and never is."""
        is_gone = np.zeros(len(self), bool)
        for folder, row_of in self._rows_by_folder.items():
            unlisted = set(row_of)
            with suppress(OSError):
                unlisted.difference_update(os.listdir(folder))  # noqa: PTH208
            is_gone[[row for name in unlisted if not os.path.lexists(folder + name) for row in row_of[name]]] = True
        return is_gone

    @cached_property
    def _rows_by_folder(self) -> dict[str, dict[str, list[int]]]:
        rows = defaultdict[str, dict[str, list[int]]](dict)
        for row, path in enumerate(self.paths):
            folder, separator, name = path.rpartition(os.sep)
            rows[folder + separator].setdefault(name, []).append(row)
        return {folder: own for folder, own in rows.items() if os.path.isabs(folder)}  # noqa: PTH117

    def _arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "paths"}


def describe_missing(pile: Pile, among: np.ndarray, *, with_places: bool = True) -> str:
    """A sentence about those of these photos whose files are gone, or a blank."""
    paths = [pile.paths[row] for row in np.flatnonzero(among & pile.are_missing())]
    if not paths:
        return ""
    folders = sorted({os.path.dirname(path) for path in paths})  # noqa: PTH120
    where = f"in {some_of(folders, 3)}" if with_places else "where they were"
    return f"{len(paths):,} photos are no longer {where}. They stay in the run"
