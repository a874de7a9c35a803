"""What a run on a user's photos keeps of each one, so that it can be reviewed and refined without its encoder."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from comex_fast.data.images import Images
from comex_fast.data.index import pack_names, unpack_names
from comex_fast.data.task import UNKNOWN
from comex_fast.discovery.communities import FREE

DISCARDED = -2
# What follows a photo when the pile is read from its folders again.
_HISTORY = ("first_groups", "groups", "is_corrected", "is_added", "is_waiting")


@dataclass(frozen=True)
class Pile:
    """The labelled training photos and the unlabelled ones. A group is a base class, a cluster after those, or -1."""

    paths: list[str]
    digests: np.ndarray
    features: np.ndarray
    known: np.ndarray
    """A labelled photo's class, or FREE."""
    truth: np.ndarray
    """It is only scored against."""
    first_groups: np.ndarray
    """Where each photo was put without any correction. Every refinement starts from these."""
    groups: np.ndarray
    """Where the last refinement put it, which may be DISCARDED."""
    is_corrected: np.ndarray
    is_added: np.ndarray
    """Whether `refine --add` brought it."""
    is_waiting: np.ndarray
    """Whether it came after training, and no refinement has yet looked for new classes among such photos."""

    @classmethod
    def of(cls, images: Images, features: Tensor, groups: np.ndarray, **columns: np.ndarray) -> Self:
        """Unlabelled photos without a history, but for what `columns` say."""
        count = len(images)
        flags = {name: np.zeros(count, bool) for name in ("is_corrected", "is_added", "is_waiting")}
        blank = {"known": np.full(count, FREE), "truth": np.full(count, UNKNOWN), **flags}
        return cls(
            images.paths, images.digests, features.numpy(), first_groups=groups, groups=groups, **blank | columns
        )

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        return cls(unpack_names(arrays.pop("paths")), **arrays)

    def as_tensors(self) -> dict[str, Tensor]:
        return {
            name: torch.tensor(array) for name, array in (self._arrays() | {"paths": pack_names(self.paths)}).items()
        }

    def __len__(self) -> int:
        return len(self.paths)

    def __add__(self, other: Self) -> Self:
        arrays = {name: np.concatenate([own, getattr(other, name)]) for name, own in self._arrays().items()}
        return type(self)(self.paths + other.paths, **arrays)

    def take(self, chosen: np.ndarray) -> Self:
        """By a mask."""
        paths = [self.paths[row] for row in np.flatnonzero(chosen).tolist()]
        return type(self)(paths, **{name: array[chosen] for name, array in self._arrays().items()})

    def continuing(self, earlier: Self) -> Self:
        """With the history of each unlabelled photo that `earlier` has too, at its path or else at any."""
        earlier = earlier.take(earlier.known == FREE)
        by_content = {digest: row for row, digest in enumerate(earlier.digests.tolist())}
        by_both = {pair: row for row, pair in enumerate(zip(earlier.paths, earlier.digests.tolist(), strict=True))}
        pairs = zip(self.paths, self.digests.tolist(), strict=True)
        rows = np.array([by_both.get(pair, by_content.get(pair[1], -1)) for pair in pairs])
        columns = {name: np.where(rows >= 0, getattr(earlier, name)[rows], getattr(self, name)) for name in _HISTORY}
        return replace(self, **columns)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "paths"}


class Refinement(NamedTuple):
    """The classifier of a refined run, in place of the model's own."""

    readout: nn.Linear
    labels: list[str]
    """What each base class and then each cluster was called at the time."""

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        groups, dim = tensors["weight"].shape
        readout = nn.Linear(dim, groups, device="meta")
        readout.load_state_dict({name: tensors[name] for name in ("weight", "bias")}, assign=True)
        return cls(readout, unpack_names(tensors["labels"].numpy()))

    def as_tensors(self) -> dict[str, Tensor]:
        return self.readout.state_dict() | {"labels": torch.tensor(pack_names(self.labels))}
