"""What a classifier knows of its run's own photos: how far their classes reach, and the exceptions among them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from comex_fast.discovery.familiarity import Familiarity

UNFAMILIAR = 0.045
"""The familiarity below which a picture is rejected, unless the user says otherwise."""


class Recalled(NamedTuple):
    """For each of N pictures."""

    is_known: Tensor
    """Whether it is one of the remembered photos. If not, the other two mean nothing."""
    groups: Tensor
    """Its base class or cluster, or a negative number for none."""
    is_certain: Tensor
    """Whether the user said so."""


class Recognition(nn.Module):
    """It remembers the photos that the linear classifier and the familiarity alone might not give their label.

    They are known again by their features, so `predict`, `load` and the ONNX file all agree with assignments.csv.
    """

    units: Tensor
    """[M, D], in the familiarity's space."""
    least_cosines: Tensor
    groups: Tensor
    is_certain: Tensor
    is_in_use: Tensor
    """For each base class and cluster, whether it can be an answer. One that a review emptied cannot."""

    def __init__(self, familiarity: Familiarity, is_in_use: Tensor, readout: nn.Linear | None = None) -> None:
        """A `readout` takes the place of the model's own."""
        super().__init__()
        self.familiarity, self.readout = familiarity, readout
        self.register_buffer("is_in_use", is_in_use)
        self.remember(torch.zeros(0, len(familiarity.origin)), torch.zeros(0), torch.zeros(0), torch.zeros(0))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        familiarity = Familiarity(
            *(tensors[f"familiarity.{name}"] for name in ("origin", "matrix", "centres", "quantiles"))
        )
        readout = None
        if "readout.weight" in tensors:
            groups, dim = tensors["readout.weight"].shape
            readout = nn.Linear(dim, groups, device="meta")
            readout.load_state_dict({name: tensors[f"readout.{name}"] for name in ("weight", "bias")}, assign=True)
        recognition = cls(familiarity, tensors["is_in_use"], readout)
        recognition.remember(*(tensors[name][1:] for name in ("units", "least_cosines", "groups", "is_certain")))
        return recognition

    def remember(self, units: Tensor, least_cosines: Tensor, groups: Tensor, is_certain: Tensor) -> None:
        """A first row that nothing matches keeps every tensor from being empty."""
        columns = {
            "units": units,
            "least_cosines": least_cosines,
            "groups": groups.long(),
            "is_certain": is_certain.bool(),
        }
        for name, column in columns.items():
            first = column.new_full((1, *column.shape[1:]), 2 if name == "least_cosines" else 0)
            self.register_buffer(name, torch.cat([first, column]))

    def recall(self, features: Tensor) -> Recalled:
        margins, rows = (self.familiarity.space.place(features) @ self.units.T - self.least_cosines).max(1)
        return Recalled(margins > 0, self.groups[rows], self.is_certain[rows])

    def forward(self, features: Tensor) -> Tensor:
        """[N]: the familiarity, which for a remembered photo is on the right side of the default threshold."""
        scores, recalled = self.familiarity(features), self.recall(features)
        return torch.where(recalled.is_known, scores.clamp(min=UNFAMILIAR) * (recalled.groups >= 0), scores)
