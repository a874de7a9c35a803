"""The four experts, with every head and both granularities."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from comex_fast.methods.ops import Ops
from comex_fast.methods.projectors import Projectors
from comex_fast.settings.groups import Architecture


class Pair(NamedTuple):
    """The logits of a base expert and of the novel expert that it trains with."""

    base: Tensor
    novel: Tensor

    def side_by_side(self) -> Tensor:
        """Of the class experts: [H, V, N, Cb + K]"""
        return torch.cat([self.base.expand(len(self.novel), -1, -1, -1), self.novel], -1)


class Logits(NamedTuple):
    """One granularity's logits. A pair that is switched off is None."""

    class_experts: Pair | None
    """base [V, N, Cb], novel [H, V, N, K]"""
    batch_experts: Pair | None
    """base [V, N, Cb + Cn], novel [H, V, N, Cb + K]"""

    def summed(self, batch_weight: float = 1.0) -> Tensor:
        """[H, V, N, Cb + Cn], at K = Cn"""
        terms = [] if self.class_experts is None else [self.class_experts.side_by_side()]
        if self.batch_experts is not None:
            terms += [batch_weight * own for own in self.batch_experts]
        return reduce(torch.add, terms)


class Experts(nn.Module):
    def __init__(self, feature_dim: int, num_base: int, num_novel: int, architecture: Architecture) -> None:
        super().__init__()
        self.num_base, self.num_novel, self.num_heads = num_base, num_novel, architecture.num_heads
        self.clusters: tuple[int, ...] = (num_novel, num_novel * architecture.overcluster_factor)
        self.shares: Tensor | None
        """[Cn]: the share of the novel images in each cluster, where a survey has found it."""
        self.register_buffer("shares", None, persistent=False)
        self.kinds = ("class",) * architecture.class_experts + ("batch",) * architecture.batch_experts

        # Pretraining needs the base-class expert even where discovery does without it.
        self.base_class = unit_prototypes(num_base, feature_dim)
        self._add_parts(feature_dim, architecture)

    def _add_parts(self, feature_dim: int, architecture: Architecture) -> None:
        num_base, num_novel = self.num_base, self.num_novel
        self.base_batch = unit_prototypes(num_base + num_novel, feature_dim) if architecture.batch_experts else None
        # The novel experts' prototypes and MLPs are ordered by granularity, then kind, then head.
        widths = [k if kind == "class" else num_base + k for k in self.clusters for kind in self.kinds]
        self.novel = nn.ParameterList(unit_prototypes(self.num_heads, width, architecture.proj_dim) for width in widths)
        self.projectors = Projectors(
            len(widths) * self.num_heads, feature_dim, architecture.hidden_dim, architecture.proj_dim
        )

    def forward(self, features: Tensor, ops: Ops) -> tuple[list[Logits], Tensor]:
        """features [V, N, D] -> each granularity's logits, and the projections [2, kinds, H, V, N, P]"""
        views, rows = features.shape[:2], features.flatten(0, 1)
        projections = self.projectors(rows, views[0])
        base_prototypes = {"class": self.base_class, "batch": self.base_batch}
        base = {kind: ops.cosine_logits(rows, base_prototypes[kind]).unflatten(0, views) for kind in self.kinds}
        novel = iter(
            ops.cosine_logits(heads, prototypes).unflatten(1, views)
            for heads, prototypes in zip(projections.split(self.num_heads), self.novel, strict=True)
        )
        pairs = [{kind: Pair(base[kind], next(novel)) for kind in self.kinds} for _ in self.clusters]
        return (
            [Logits(pair.get("class"), pair.get("batch")) for pair in pairs],
            projections.view(len(self.clusters), len(self.kinds), self.num_heads, *views, -1),
        )

    @torch.no_grad()
    def start_from(self, features: Tensor, clusterings: list[Tensor]) -> None:
        """Point each novel prototype at its cluster's centre. features [N, D]; [H, N] for each granularity."""
        projections = normalize(self.projectors.train()(features, 1), dim=-1)
        centred = (projections - projections.mean(1, keepdim=True)).split(self.num_heads)
        for index, (prototypes, rows) in enumerate(zip(self.novel, centred, strict=True)):
            granularity = index // len(self.kinds)
            point_at_centres(prototypes[:, -self.clusters[granularity] :], rows, clusterings[granularity])

    @torch.no_grad()
    def share_base_prototypes(self) -> None:
        """Start the base-batch expert from the pretrained one. A short discovery would not train it from nothing."""
        if self.base_batch is not None:
            self.base_batch[: self.num_base] = self.base_class

    @torch.no_grad()
    def normalise_prototypes(self) -> None:
        """Scale the prototypes in training to unit length, so that the next step's logits are cosines."""
        for prototypes in (self.base_class, self.base_batch, *self.novel):
            if prototypes is not None and prototypes.requires_grad:
                prototypes /= torch.linalg.vector_norm(prototypes, dim=-1, keepdim=True)


def point_at_centres(prototypes: Tensor, rows: Tensor, clusters: Tensor) -> None:
    """In place: prototypes [H, K, P], for centred rows [H, N, P] in the clusters [H, N]."""
    centres = one_hot(clusters, prototypes.shape[1]).to(rows).mT @ rows
    # An empty cluster, or one that holds every row, has no direction and keeps its random one.
    prototypes.copy_(torch.where(centres.norm(dim=-1, keepdim=True) > 1e-3, normalize(centres, dim=-1), prototypes))


def unit_prototypes(*shape: int) -> nn.Parameter:
    return nn.Parameter(normalize(torch.empty(shape).uniform_(-1, 1), dim=-1))
