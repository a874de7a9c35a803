"""What a method is given in each step.

A batch is Nb labelled rows and then Nn unlabelled ones, in V views. H is the number of heads, K that of clusters.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import normalize

from comex_fast.methods.experts import Logits


class Rows(NamedTuple):
    """What a step knows of its images besides their pixels."""

    labels: Tensor
    """[Nb]"""
    places: Tensor
    """[Nn]: each unlabelled row's place among those that discovery trains on."""
    indices: Tensor
    """[N]: each row's place among the labelled or among the unlabelled images, as they were given."""
    epoch: Tensor
    """[], counted from 0."""

    @classmethod
    def unplaced(cls, labels: Tensor, novel_rows: int) -> "Rows":
        """For a trial, in which every image is the first."""
        return cls(
            labels, labels.new_zeros(novel_rows), labels.new_zeros(len(labels) + novel_rows), labels.new_zeros(())
        )


@dataclass
class Batch:
    """It has the fields of `Rows`, and these."""

    labels: Tensor
    places: Tensor
    indices: Tensor
    epoch: Tensor
    features: Tensor
    """[V, N, D]: the encoder's output, after any whitening."""
    images: Tensor | None
    """[V, n, 3, S, S]: this rank's large views, as the encoder got them. Stored features and tokens have none."""
    granularities: list[Logits]
    """Every expert's cosines, for the classes and then for any over-clusters."""
    all_projections: Tensor
    """[granularities, kinds of experts, H, V, N, P]"""
    all_targets: tuple[Tensor, ...] = ()
    """The method's own, for each granularity."""
    head_losses: Tensor | None = None
    """[H]: a method may fill it, and the head with the least then answers. Otherwise the first does."""

    @property
    def logits(self) -> Tensor:
        """[H, V, N, Cb + Cn]: the class experts' cosines, or without them the novel-batch expert's."""
        class_experts, batch_experts = self.granularities[0]
        if class_experts is not None:
            return class_experts.side_by_side()
        assert batch_experts is not None
        return batch_experts.novel

    @property
    def projections(self) -> Tensor:
        """[H, V, N, P]: the unit vectors that gave the novel logits."""
        return normalize(self.all_projections[0, 0].float(), dim=-1)

    @property
    def targets(self) -> Tensor | None:
        """The unlabelled rows' shares of the Cn clusters: [H, 2, Nn, Cn], or [Nn, Cn] where they are stored."""
        return self.all_targets[0] if self.all_targets else None
