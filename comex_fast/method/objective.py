"""The losses of the two phases, from the encoder's output on.

A batch is Nb base rows and then Nn novel rows, in V views. H is the number of heads, K that of clusters.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.nn.functional import cross_entropy, normalize

from comex_fast.config import Objective
from comex_fast.method.experts import Experts, Logits, Pair
from comex_fast.method.ops import Ops
from comex_fast.method.queue import Queue

LARGE_VIEWS = 2
"""The first two views give the targets. Any further ones are small crops, which only predict."""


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
        loss = cross_entropy(logits / self.settings.temperature, labels.repeat(len(features)))
        return Outcome(loss, loss.detach().repeat(self.experts.num_heads))


class Discovery(nn.Module):
    """Swapped prediction of pseudo-labels by all experts, and the regulariser."""

    def __init__(self, experts: Experts, settings: Objective, ops: Ops) -> None:
        super().__init__()
        self.experts, self.settings, self.ops = experts, settings, ops
        sizes = experts.num_heads, LARGE_VIEWS, settings.queue_size, experts.novel[0].shape[-1]
        self.queues = nn.ModuleList(Queue(*sizes, k) for k in experts.clusters if settings.queue_size)

    def trained_parameters(self) -> list[nn.Parameter]:
        unused = None if "class" in self.experts.kinds else self.experts.base_class
        return [parameter for parameter in self.experts.parameters() if parameter is not unused]

    def forward(self, features: Tensor, labels: Tensor) -> Outcome:
        """features [V, Nb + Nn, D], labels [Nb]"""
        settings, base_rows, num_base = self.settings, len(labels), self.experts.num_base
        granularities, projections = self.experts(features, self.ops)
        granularities = [_own_rows(logits, base_rows) for logits in granularities]

        targets = [self._pseudo_labels(logits, base_rows) for logits in granularities]
        if settings.queue_size:
            novel_projections = projections[:, :, :, :LARGE_VIEWS, base_rows:].to(targets[0].dtype)
            queries = normalize(normalize(novel_projections, dim=-1).sum(1), dim=-1)
            targets = [self._aggregate(*arguments) for arguments in zip(self.queues, queries, targets, strict=True)]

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
            loss = loss.add(self._stray_logits(batch_pairs), alpha=settings.reg_weight / 3)
        return Outcome(loss, losses.detach()[: len(self.experts.kinds)].sum(0), tuple(targets))

    @torch.no_grad()
    def _pseudo_labels(self, logits: Logits, base_rows: int) -> Tensor:
        """The novel experts' mean Sinkhorn assignment, [H, 2, Nn, K]."""
        scores = []
        if logits.class_experts is not None:
            scores.append(logits.class_experts.novel[:, :LARGE_VIEWS, base_rows:])
        if logits.batch_experts is not None:
            scores.append(logits.batch_experts.novel[:, :LARGE_VIEWS, :, self.experts.num_base :])
        settings = self.settings
        return self.ops.sinkhorn(torch.stack(scores), settings.sinkhorn_epsilon, settings.sinkhorn_iters).mean(0)

    def _aggregate(self, queue: Queue, queries: Tensor, targets: Tensor) -> Tensor:
        """Enqueue the rows, then mix in their neighbours' targets. Gradient flows through these into `queries`."""
        full, settings = queue.push(queries, targets), self.settings
        mixing = {"targets": targets, "alpha": settings.queue_alpha, "sharp": settings.sharp, "ready": full}
        return self.ops.queue_aggregate(queries, queue.feats, queue.targets, settings.temperature, **mixing)

    def _stray_logits(self, pairs: list[Pair]) -> Tensor:
        """The summed norms of what each batch expert says about the other set's classes."""
        num_base = self.experts.num_base
        novel_norms = [vector_norm(pair.novel[..., :num_base]) for pair in pairs]
        # The one base-batch expert counts once for each head.
        base_norm = vector_norm(pairs[0].base[..., num_base:])
        return torch.add(novel_norms[0] + novel_norms[1], base_norm, alpha=self.experts.num_heads**0.5)


def _own_rows(logits: Logits, base_rows: int) -> Logits:
    """A batch expert trains on its own set's rows only."""
    if logits.batch_experts is None:
        return logits
    base, novel = logits.batch_experts
    return Logits(logits.class_experts, Pair(base[:, :base_rows], novel[:, :, base_rows:]))
