"""The baseline: ComEx's step organised as the official code organises it, written here from the method.

It is eager, has a module for each head and calls it once for each view, picks rows with boolean masks, solves each
Sinkhorn problem alone, fills dense targets, and keeps the queue's pointer on the host.
tests/method/test_objective.py shows that it computes the same loss as the product.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from comex_fast.config import Config


def sinkhorn_one(logits: Tensor, epsilon: float = 0.05, iters: int = 3) -> Tensor:
    """One problem [N, K], outside the log domain."""
    plan = (logits.detach().float() / epsilon).exp().T
    clusters, rows = plan.shape
    plan /= plan.sum()
    for _ in range(iters):
        plan /= plan.sum(1, keepdim=True)
        plan /= clusters
        plan /= plan.sum(0, keepdim=True)
        plan /= rows
    return (plan * rows).T


def aggregate(feats: Tensor, queue_feats: Tensor, queue_targets: Tensor, temperature: float) -> Tensor:
    weights = (torch.einsum("...nd,...qd->...nq", feats, queue_feats.clone()) / temperature).softmax(-1)
    return torch.einsum("...nq,...qk->...nk", weights, queue_targets.clone())


def sharpen(targets: Tensor, sharp: float) -> Tensor:
    powers = targets ** (1 / sharp)
    return powers / powers.sum(-1, keepdim=True)


def dense_swapped_loss(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Both are [2, H, N, Cb + K]."""
    first, second = (
        -(targets[1 - view] * (logits[view].float() / temperature).log_softmax(-1)).sum(-1).mean() for view in (0, 1)
    )
    return (first + second) / 2


class Classifier(nn.Module):
    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.prototypes = nn.Linear(dim, classes, bias=False)

    def forward(self, unit_features: Tensor) -> Tensor:
        return self.prototypes(unit_features)


class Projector(nn.Module):
    def __init__(self, dim: int, hidden: int, out: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(dim, hidden), nn.BatchNorm1d(hidden), nn.ReLU(True), nn.Linear(hidden, out))

    def forward(self, features: Tensor) -> Tensor:
        return normalize(self.mlp(features), dim=-1)


class NovelExpert(nn.Module):
    def __init__(self, dim: int, classes: int, config: Config) -> None:
        super().__init__()
        sizes, heads = config.architecture, range(config.architecture.num_heads)
        self.projectors = nn.ModuleList(Projector(dim, sizes.hidden_dim, sizes.proj_dim) for _ in heads)
        self.prototypes = nn.ModuleList(Classifier(sizes.proj_dim, classes) for _ in heads)

    def forward(self, views: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Logits [V, H, N, classes] and unit projections [V, H, N, P]."""
        logits, projections = [], []
        for features in views:
            heads = [projector(features) for projector in self.projectors]
            logits.append(torch.stack([classify(head) for classify, head in zip(self.prototypes, heads, strict=True)]))
            projections.append(torch.stack(heads))
        return torch.stack(logits), torch.stack(projections)


class HostQueue(nn.Module):
    feats: Tensor
    targets: Tensor
    pointer: Tensor

    def __init__(self, clusters: int, config: Config) -> None:
        super().__init__()
        shape = 2, config.architecture.num_heads, config.objective.queue_size
        self.register_buffer("feats", torch.zeros(*shape, config.architecture.proj_dim))
        self.register_buffer("targets", torch.full((*shape, clusters), -1.0))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def push(self, feats: Tensor, targets: Tensor) -> bool:
        size, start, rows = self.feats.shape[2], int(self.pointer), feats.shape[2]
        fitting = min(rows, size - start)
        for stored, new in (self.feats, feats), (self.targets, targets):
            stored[:, :, start : start + fitting] = new[:, :, :fitting]
            stored[:, :, : rows - fitting] = new[:, :, fitting:]
        self.pointer.fill_((start + rows) % size)
        return -1 not in self.targets


class BaselineHeads(nn.Module):
    """All four experts and the objective. Its tensors have the official checkpoint's names."""

    def __init__(self, dim: int, config: Config) -> None:
        super().__init__()
        self.settings, self.num_base = config.objective, config.data.classes.base
        cb, cn = config.data.classes
        over = cn * config.architecture.overcluster_factor
        self.head_base, self.head_batch_base = Classifier(dim, cb), Classifier(dim, cb + cn)
        self.head_novel, self.head_novel_over = NovelExpert(dim, cn, config), NovelExpert(dim, over, config)
        self.head_batch_novel = NovelExpert(dim, cb + cn, config)
        self.head_batch_novel_over = NovelExpert(dim, cb + over, config)
        self.queue, self.queue_over = HostQueue(cn, config), HostQueue(over, config)

    @torch.no_grad()
    def normalise_prototypes(self) -> None:
        for module in self.modules():
            if isinstance(module, Classifier):
                module.prototypes.weight.copy_(normalize(module.prototypes.weight.clone(), dim=1))

    def forward(self, views: list[Tensor], labels: Tensor) -> Tensor:
        """Two views of features [N, D], and labels [N] in which a novel row has any number from Cb up."""
        heads, is_base = len(self.head_novel.projectors), labels < self.num_base
        base_class, base_batch = (
            torch.stack([expert(normalize(features, dim=-1)) for features in views])[:, None].expand(-1, heads, -1, -1)
            for expert in (self.head_base, self.head_batch_base)
        )
        base_batch = base_batch[:, :, is_base]
        shared = views, labels, is_base, base_class, base_batch
        loss, stray = self._granularity(self.head_novel, self.head_batch_novel, self.queue, *shared)
        loss_over, stray_over = self._granularity(
            self.head_novel_over, self.head_batch_novel_over, self.queue_over, *shared
        )
        strays = base_batch[..., self.num_base :].float().norm() + stray + stray_over
        return (loss + loss_over) / 2 + self.settings.reg_weight * strays / 3

    def _granularity(
        self,
        class_expert: NovelExpert,
        batch_expert: NovelExpert,
        queue: HostQueue,
        views: list[Tensor],
        labels: Tensor,
        is_base: Tensor,
        base_class: Tensor,
        base_batch: Tensor,
    ) -> tuple[Tensor, Tensor]:
        settings, cb = self.settings, self.num_base
        (novel_class, class_projections), (novel_batch, batch_projections) = class_expert(views), batch_expert(views)
        class_logits, batch_logits = torch.cat([base_class, novel_class], -1), torch.zeros_like(novel_batch)
        own_rows = novel_batch[:, :, ~is_base]
        batch_logits[:, :, is_base, : base_batch.shape[-1]] = base_batch
        batch_logits[:, :, ~is_base] = own_rows

        targets, known = torch.zeros_like(class_logits, dtype=torch.float32), one_hot(labels[is_base], cb).float()
        for view in range(2):
            for head in range(targets.shape[1]):
                scores = novel_class[view, head, ~is_base], novel_batch[view, head, ~is_base, cb:]
                first, second = (sinkhorn_one(y, settings.sinkhorn_epsilon, settings.sinkhorn_iters) for y in scores)
                targets[view, head, is_base, :cb] = known
                targets[view, head, ~is_base, cb:] = (first + second) / 2

        queries = normalize(class_projections[:, :, ~is_base] + batch_projections[:, :, ~is_base], dim=-1)
        if queue.push(queries, targets[:, :, ~is_base, cb:]):
            neighbours = aggregate(queries, queue.feats, queue.targets, settings.temperature)
            mixture = settings.queue_alpha * targets[:, :, ~is_base, cb:] + (1 - settings.queue_alpha) * neighbours
            targets[:, :, ~is_base, cb:] = sharpen(mixture, settings.sharp)
        class_loss, batch_loss = (
            dense_swapped_loss(y, targets, settings.temperature) for y in (class_logits, batch_logits)
        )
        return class_loss + batch_loss, own_rows[..., :cb].float().norm()
