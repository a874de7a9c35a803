"""The losses of the two phases, from the encoder's output on.

A batch is Nb base rows and then Nn novel rows, in V views. H is the number of heads, K that of clusters.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from comex_fast.config import LARGE_VIEWS, Objective
from comex_fast.method.experts import Experts, Logits, Pair
from comex_fast.method.extensions import Batch, BatchFunction, Extensions, as_scalar, as_targets
from comex_fast.method.norms import SummedNorms, Unit
from comex_fast.method.queue import Queue
from comex_fast.ops import Ops


class Outcome(NamedTuple):
    loss: Tensor
    head_losses: Tensor
    """[H]: each head's cross-entropy at K = Cn, without gradient."""
    targets: tuple[Tensor, ...] = ()
    """[H, 2, Nn, K] for each granularity."""


class Pretraining(nn.Module):
    """Cross-entropy of the base-class expert, on base rows alone."""

    def __init__(self, experts: Experts, settings: Objective, ops: Ops) -> None:
        super().__init__()
        self.experts, self.settings, self.ops = experts, settings, ops

    def trained_parameters(self) -> list[nn.Parameter]:
        return [self.experts.base_class]

    def forward(self, features: Tensor, labels: Tensor) -> Outcome:
        """features [V, Nb, D], labels [Nb]"""
        logits = self.ops.cosine_logits(features.flatten(0, 1), self.experts.base_class)
        temperature, smoothing = self.settings.temperature, self.settings.label_smoothing
        loss = cross_entropy(logits / temperature, labels.repeat(len(features)), label_smoothing=smoothing)
        return Outcome(loss, loss.detach().repeat(self.experts.num_heads))


class Discovery(nn.Module):
    """Swapped prediction of pseudo-labels by all experts, and the regulariser."""

    norm_weights: Tensor

    def __init__(self, experts: Experts, settings: Objective, ops: Ops) -> None:
        super().__init__()
        self.experts, self.settings, self.ops = experts, settings, ops
        sizes = experts.num_heads, LARGE_VIEWS, settings.queue_size, experts.novel[0].shape[-1]
        self.queue = Queue(*sizes, experts.clusters) if settings.queue_size else None
        # The one base-batch expert counts once for each head, under the root.
        norm_weights = torch.tensor([experts.num_heads**0.5, 1, 1]) * settings.reg_weight / 3
        self.register_buffer("norm_weights", norm_weights, persistent=False)
        self.extra_loss: BatchFunction | None = None
        self.own_targets: BatchFunction | None = None

    def extend(self, extensions: Extensions) -> None:
        """With any, `labels` go on with each row's index and then the epoch. A module is saved with the objective."""
        self.extra_loss, self.own_targets = extensions

    def trained_parameters(self) -> list[nn.Parameter]:
        unused = None if "class" in self.experts.kinds else self.experts.base_class
        own = [parameter for parameter in self.experts.parameters() if parameter is not unused]
        return own + Extensions(self.extra_loss, self.own_targets).parameters()

    def forward(self, features: Tensor, labels: Tensor) -> Outcome:
        """features [V, Nb + Nn, D], labels [Nb]"""
        granularities, projections = self.experts(features, self.ops)
        labels, batch = self._for_hooks(features, labels, granularities[0], projections)
        settings, base_rows = self.settings, self._base_rows(labels)
        granularities = [own_rows(logits, base_rows) for logits in granularities]

        targets = self._targets(granularities, projections, labels)
        if batch is not None and self.own_targets is not None:  # Over-clustering keeps its own.
            targets[0] = as_targets(self.own_targets(batch), targets[0])
        row_losses = [
            self._row_losses(pair, labels[:base_rows], target)
            for logits, target in zip(granularities, targets, strict=True)
            for pair in logits
            if pair is not None
        ]
        losses = torch.stack(row_losses).mean((2, 3))  # [granularities * kinds, H]
        loss = losses.sum() / (len(granularities) * self.experts.num_heads)

        batch_pairs = [logits.batch_experts for logits in granularities if logits.batch_experts is not None]
        if batch_pairs and settings.reg_weight:
            loss = loss + self._regulariser(batch_pairs)
        if batch is not None and self.extra_loss is not None:
            loss = loss + as_scalar(self.extra_loss(batch))
        return Outcome(loss, losses.detach()[: len(self.experts.kinds)].sum(0), tuple(targets))

    def _for_hooks(
        self, features: Tensor, labels: Tensor, logits: Logits, projections: Tensor
    ) -> tuple[Tensor, Batch | None]:
        """The labels without what only a caller's functions need, and the `Batch` for those if there are any."""
        if self.extra_loss is None and self.own_targets is None:
            return labels, None
        labels, indices, epoch = labels.split([len(labels) - features.shape[1] - 1, features.shape[1], 1])
        known, units = labels[: self._base_rows(labels)], normalize(projections[0, 0].float(), dim=-1)
        return labels, Batch(features, _joint(logits), known, indices, epoch[0], units)

    def _base_rows(self, labels: Tensor) -> int:
        return len(labels)

    def _targets(self, granularities: list[Logits], projections: Tensor, labels: Tensor) -> list[Tensor]:
        """[H, 2, Nn, K] for each granularity."""
        base_rows = len(labels)
        # Over-clustering stays even: with many clusters, a large class can take several.
        targets = [self._pseudo_labels(logits, base_rows, index == 0) for index, logits in enumerate(granularities)]
        if self.queue is None:
            return targets
        novel_projections = projections[:, :, :, :LARGE_VIEWS, base_rows:].to(targets[0].dtype)
        return self._aggregate(self.queue, Unit.apply(Unit.apply(novel_projections).sum(1)), targets)

    def _row_losses(self, pair: Pair, labels: Tensor, targets: Tensor) -> Tensor:
        """[H, V, Nb + Nn]"""
        num_base, temperature = self.experts.num_base, self.settings.temperature
        return self.ops.swapped_cross_entropy(pair.base, pair.novel, labels, targets, num_base, temperature)

    @torch.no_grad()
    def _pseudo_labels(self, logits: Logits, base_rows: int, is_uneven: bool) -> Tensor:
        """The novel experts' mean Sinkhorn assignment, [H, 2, Nn, K]."""
        scores = []
        if logits.class_experts is not None:
            scores.append(logits.class_experts.novel[:, :LARGE_VIEWS, base_rows:])
        if logits.batch_experts is not None:
            scores.append(logits.batch_experts.novel[:, :LARGE_VIEWS, :, self.experts.num_base :])
        stacked, settings = torch.stack(scores), self.settings
        shares = self.experts.shares if is_uneven else None
        return self.ops.sinkhorn(stacked, settings.sinkhorn_epsilon, settings.sinkhorn_iters, prior=shares).mean(0)

    def _aggregate(self, queue: Queue, queries: Tensor, targets: list[Tensor]) -> list[Tensor]:
        """Enqueue the rows, then mix in their neighbours' targets. Gradient flows through these into `queries`."""
        settings = self.settings
        mixing = {"alpha": settings.queue_alpha, "sharp": settings.sharp, "ready": queue.push(queries, targets)}
        return [
            self.ops.queue_aggregate(query, feats, stored, settings.temperature, targets=own, packed=packed, **mixing)
            for query, feats, stored, packed, own in zip(
                queries.unbind(), queue.feats, queue.targets, queue.packed, targets, strict=True
            )
        ]

    def _regulariser(self, pairs: list[Pair]) -> Tensor:
        """The norms of what each batch expert says about the other set's classes."""
        num_base = self.experts.num_base
        strays = pairs[0].base[..., num_base:], *(pair.novel[..., :num_base] for pair in pairs)
        return SummedNorms.apply(self.norm_weights, *strays)


def own_rows(logits: Logits, base_rows: int) -> Logits:
    """A batch expert trains on its own set's rows only."""
    if logits.batch_experts is None:
        return logits
    base, novel = logits.batch_experts
    return Logits(logits.class_experts, Pair(base[:, :base_rows], novel[:, :, base_rows:]))


def _joint(logits: Logits) -> Tensor:
    if logits.class_experts is None:
        assert logits.batch_experts is not None
        return logits.batch_experts.novel
    return logits.class_experts.side_by_side()
