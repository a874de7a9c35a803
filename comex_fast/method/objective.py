"""The losses of the two phases, from the encoder's output on.

A batch is Nb base rows and then Nn novel rows, in V views. H is the number of heads, K that of clusters.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from comex_fast.config import LARGE_VIEWS, Objective
from comex_fast.errors import InputError
from comex_fast.method.divergences import between_sets, between_views
from comex_fast.method.experts import Experts, Logits, Pair
from comex_fast.method.norms import SummedNorms, Unit
from comex_fast.method.prior import EVEN_EPOCHS, ClassPrior
from comex_fast.method.queue import Queue
from comex_fast.ops import Ops


class Outcome(NamedTuple):
    loss: Tensor
    head_losses: Tensor
    """[H]: each head's cross-entropy at K = Cn, without gradient."""
    targets: tuple[Tensor, ...] = ()
    """[H, 2, Nn, K] for each granularity."""


class Batch(NamedTuple):
    """What an extra loss is given in each step of discovery. The first `len(labels)` rows are the labelled ones."""

    features: Tensor
    """[V, N, D]: the encoder's output, after any whitening."""
    logits: Tensor
    """[H, V, N, Cb + Cn]: the class experts' cosines, or without them the novel-batch expert's."""
    labels: Tensor
    """[Nb]"""


ExtraLoss = Callable[[Batch], Tensor]


class Pretraining(nn.Module):
    """Cross-entropy of the base-class expert, on base rows alone."""

    def __init__(self, experts: Experts, settings: Objective, ops: Ops, steps_per_epoch: int = 1) -> None:
        super().__init__()
        self.experts, self.settings, self.ops = experts, settings, ops

    def trained_parameters(self) -> list[nn.Parameter]:
        return [self.experts.base_class]

    def forward(self, features: Tensor, labels: Tensor) -> Outcome:
        """features [V, Nb, D], labels [Nb]"""
        logits = self.ops.cosine_logits(features.flatten(0, 1), self.experts.base_class)
        loss = cross_entropy(logits / self.settings.temperature, labels.repeat(len(features)))
        return Outcome(loss, loss.detach().repeat(self.experts.num_heads))


class Discovery(nn.Module):
    """Swapped prediction of pseudo-labels by all experts, and the regulariser."""

    norm_weights: Tensor

    def __init__(self, experts: Experts, settings: Objective, ops: Ops, steps_per_epoch: int = 1) -> None:
        super().__init__()
        self.experts, self.settings, self.ops = experts, settings, ops
        sizes = experts.num_heads, LARGE_VIEWS, settings.queue_size, experts.novel[0].shape[-1]
        self.queue = Queue(*sizes, experts.clusters) if settings.queue_size else None
        # The one base-batch expert counts once for each head, under the root.
        norm_weights = torch.tensor([experts.num_heads**0.5, 1, 1]) * settings.reg_weight / 3
        self.register_buffer("norm_weights", norm_weights, persistent=False)
        even_steps = EVEN_EPOCHS * steps_per_epoch
        self.prior = ClassPrior(experts.num_heads, experts.num_novel, even_steps) if settings.class_prior else None
        self.extra_loss: ExtraLoss | None = None

    def trained_parameters(self) -> list[nn.Parameter]:
        unused = None if "class" in self.experts.kinds else self.experts.base_class
        extra = self.extra_loss.parameters() if isinstance(self.extra_loss, nn.Module) else ()
        own = [parameter for parameter in self.experts.parameters() if parameter is not unused]
        return own + [parameter for parameter in extra if parameter.requires_grad]

    def forward(self, features: Tensor, labels: Tensor) -> Outcome:
        """features [V, Nb + Nn, D], labels [Nb]"""
        settings, base_rows, num_base = self.settings, len(labels), self.experts.num_base
        granularities, projections = self.experts(features, self.ops)
        all_rows = granularities[0]
        granularities = [_own_rows(logits, base_rows) for logits in granularities]

        # Over-clustering stays even: with many clusters, a large class can take several.
        targets = [self._pseudo_labels(logits, base_rows, index == 0) for index, logits in enumerate(granularities)]
        if self.queue is not None:
            novel_projections = projections[:, :, :, :LARGE_VIEWS, base_rows:].to(targets[0].dtype)
            targets = self._aggregate(self.queue, Unit.apply(Unit.apply(novel_projections).sum(1)), targets)

        row_losses = [
            self.ops.swapped_cross_entropy(pair.base, pair.novel, labels, target, num_base, settings.temperature)
            for logits, target in zip(granularities, targets, strict=True)
            for pair in logits
            if pair is not None
        ]
        losses = torch.stack(row_losses).mean((2, 3))  # [granularities * kinds, H]
        loss = losses.sum() / (len(granularities) * self.experts.num_heads)

        batch_pairs = [logits.batch_experts for logits in granularities if logits.batch_experts is not None]
        if batch_pairs and settings.reg_weight:
            loss = loss + self._regulariser(batch_pairs)
        if settings.inter_class_weight or settings.intra_class_weight:
            loss = loss + self._iic(granularities[0], base_rows)
        if self.extra_loss is not None:
            loss = loss + _scalar(self.extra_loss(Batch(features, _joint(all_rows), labels)))
        return Outcome(loss, losses.detach()[: len(self.experts.kinds)].sum(0), tuple(targets))

    @torch.no_grad()
    def _pseudo_labels(self, logits: Logits, base_rows: int, is_uneven: bool) -> Tensor:
        """The novel experts' mean Sinkhorn assignment, [H, 2, Nn, K]."""
        scores = []
        if logits.class_experts is not None:
            scores.append(logits.class_experts.novel[:, :LARGE_VIEWS, base_rows:])
        if logits.batch_experts is not None:
            scores.append(logits.batch_experts.novel[:, :LARGE_VIEWS, :, self.experts.num_base :])
        stacked, settings = torch.stack(scores), self.settings
        shares = None if not is_uneven else self.experts.shares if self.prior is None else self.prior(stacked.sum(0))
        return self.ops.sinkhorn(stacked, settings.sinkhorn_epsilon, settings.sinkhorn_iters, prior=shares).mean(0)

    def _aggregate(self, queue: Queue, queries: Tensor, targets: list[Tensor]) -> list[Tensor]:
        """Enqueue the rows, then mix in their neighbours' targets. Gradient flows through these into `queries`."""
        settings = self.settings
        mixing = {"alpha": settings.queue_alpha, "sharp": settings.sharp, "ready": queue.push(queries, targets)}
        return [
            self.ops.queue_aggregate(query, feats, stored, settings.temperature, targets=own, **mixing)
            for query, feats, stored, own in zip(queries.unbind(), queue.feats, queue.targets, targets, strict=True)
        ]

    def _regulariser(self, pairs: list[Pair]) -> Tensor:
        """The norms of what each batch expert says about the other set's classes."""
        num_base = self.experts.num_base
        strays = pairs[0].base[..., num_base:], *(pair.novel[..., :num_base] for pair in pairs)
        return SummedNorms.apply(self.norm_weights, *strays)

    def _iic(self, logits: Logits, base_rows: int) -> Tensor:
        """IIC's terms on the class experts: push base rows from novel ones, and pull a row's views together."""
        assert logits.class_experts is not None
        settings = self.settings
        base, novel = (expert[..., :LARGE_VIEWS, :, :] / settings.temperature for expert in logits.class_experts)
        joint = torch.cat([base.expand(len(novel), -1, -1, -1), novel], -1)
        apart = between_sets(joint[:, :, :base_rows], joint[:, :, base_rows:])
        together = between_views(base[:, :base_rows]) + between_views(novel[:, :, base_rows:])
        return settings.intra_class_weight * together - settings.inter_class_weight * apart


def _own_rows(logits: Logits, base_rows: int) -> Logits:
    """A batch expert trains on its own set's rows only."""
    if logits.batch_experts is None:
        return logits
    base, novel = logits.batch_experts
    return Logits(logits.class_experts, Pair(base[:, :base_rows], novel[:, :, base_rows:]))


def _joint(logits: Logits) -> Tensor:
    if logits.class_experts is None:
        assert logits.batch_experts is not None
        return logits.batch_experts.novel
    base, novel = logits.class_experts
    return torch.cat([base.expand(len(novel), -1, -1, -1), novel], -1)


def _scalar(extra_loss: object) -> Tensor:
    if not (isinstance(extra_loss, Tensor) and extra_loss.numel() == 1):
        found = list(extra_loss.shape) if isinstance(extra_loss, Tensor) else type(extra_loss).__name__
        raise InputError(f"extra_loss must return a tensor with one number, not {found}")
    return extra_loss.reshape(())
