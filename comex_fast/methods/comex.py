"""ComEx (Yang et al., CVPR 2022), and UNO (Fini et al., ICCV 2021), which lacks its batch experts and its queue."""

import torch
from torch import Tensor

from comex_fast.data.batching.sampling import Sampler
from comex_fast.methods.batch import Batch
from comex_fast.methods.experts import Logits, Pair
from comex_fast.methods.method import Method, Setup
from comex_fast.methods.norms import SummedNorms, Unit
from comex_fast.methods.queue import Queue
from comex_fast.settings.groups import LARGE_VIEWS


class ExpertLoss(Method):
    """Every expert's cross-entropy with the targets that a subclass gives, and the regulariser."""

    name = "comex"
    smoothing = 0.0
    norm_weights: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # The one base-batch expert counts once for each head, under the root.
        norm_weights = torch.tensor([self.experts.num_heads**0.5, 1, 1]) * self.settings.reg_weight / 3
        self.register_buffer("norm_weights", norm_weights, persistent=False)

    def loss(self, batch: Batch) -> Tensor:
        granularities = [own_rows(logits, len(batch.labels)) for logits in batch.granularities]
        row_losses = [
            self.row_losses(pair, batch.labels, targets)
            for logits, targets in zip(granularities, batch.all_targets, strict=True)
            for pair in logits
            if pair is not None
        ]
        losses = torch.stack(row_losses).mean((2, 3))  # [granularities * kinds, H]
        batch.head_losses = losses.detach()[: len(self.experts.kinds)].sum(0)
        loss = losses.sum() / (len(granularities) * self.experts.num_heads)
        batch_pairs = [logits.batch_experts for logits in granularities if logits.batch_experts is not None]
        return loss + self._regulariser(batch_pairs) if batch_pairs and self.settings.reg_weight else loss

    def row_losses(self, pair: Pair, labels: Tensor, targets: Tensor) -> Tensor:
        """[H, V, Nb + Nn]"""
        arguments = pair.base, pair.novel, labels, targets, self.experts.num_base, self.settings.temperature
        return self.ops.swapped_cross_entropy(*arguments, label_smoothing=self.smoothing)

    def _regulariser(self, pairs: list[Pair]) -> Tensor:
        """The norms of what each batch expert says about the other set's classes."""
        num_base = self.experts.num_base
        non_target_logits = pairs[0].base[..., num_base:], *(pair.novel[..., :num_base] for pair in pairs)
        return SummedNorms.apply(self.norm_weights, *non_target_logits)


class ComEx(ExpertLoss):
    """Each view predicts the other's Sinkhorn assignments, mixed with those of its neighbours in a queue."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        experts, size = self.experts, self.settings.queue_size
        sizes = experts.num_heads, LARGE_VIEWS, size, experts.novel[0].shape[-1]
        self.queue = Queue(*sizes, experts.clusters) if size else None

    def targets(self, batch: Batch) -> list[Tensor]:
        """[H, 2, Nn, K] for each granularity."""
        base_rows = len(batch.labels)
        # Over-clustering stays even: with many clusters, a large class can take several.
        priors = self.experts.shares, None
        targets = [self._assigned(*pair, base_rows) for pair in zip(batch.granularities, priors, strict=True)]
        if self.queue is None:
            return targets
        projections = batch.all_projections[:, :, :, :LARGE_VIEWS, base_rows:].to(targets[0].dtype)
        return self._aggregate(self.queue, Unit.apply(Unit.apply(projections).sum(1)), targets)

    def prepare_trial(self) -> None:
        if self.queue is not None:
            self.queue.fill_randomly()

    def advice(self, sampler: Sampler) -> list[str]:
        rows, clusters, size = sampler.novel_rows, self.experts.num_novel, self.settings.queue_size
        pushed = rows * self.setup.steps
        vague = f"A batch has {rows} novel rows for {clusters} clusters, so its pseudo-labels will be vague"
        idle = f"Discovery gives the queue {pushed} of its {size} rows, so it is never full and never used"
        warnings = {f"{vague}; raise --batch-size": rows < clusters, f"{idle}; lower --queue-size": 0 < pushed < size}
        return [warning for warning, applies in warnings.items() if applies]

    @torch.no_grad()
    def _assigned(self, logits: Logits, prior: Tensor | None, base_rows: int) -> Tensor:
        """The novel experts' mean Sinkhorn assignment."""
        scores, settings = [], self.settings
        if logits.class_experts is not None:
            scores.append(logits.class_experts.novel[:, :LARGE_VIEWS, base_rows:])
        if logits.batch_experts is not None:
            scores.append(logits.batch_experts.novel[:, :LARGE_VIEWS, base_rows:, self.experts.num_base :])
        plans = self.ops.sinkhorn(torch.stack(scores), settings.sinkhorn_epsilon, settings.sinkhorn_iters, prior=prior)
        return plans.mean(0)

    def _aggregate(self, queue: Queue, queries: Tensor, targets: list[Tensor]) -> list[Tensor]:
        """Enqueue the rows, then mix in their neighbours' targets. Gradient flows through these into `queries`."""
        settings = self.settings
        mixing = {"alpha": settings.queue_alpha, "sharp": settings.sharp, "ready": queue.push(queries, targets)}
        parts = zip(queries.unbind(), queue.feats, queue.targets, queue.packed, targets, strict=True)
        return [
            self.ops.queue_aggregate(query, feats, stored, settings.temperature, targets=own, packed=packed, **mixing)
            for query, feats, stored, packed, own in parts
        ]


class Uno(ComEx):
    name = "uno"


def own_rows(logits: Logits, base_rows: int) -> Logits:
    """A batch expert trains on its own set's rows only."""
    if logits.batch_experts is None:
        return logits
    base, novel = logits.batch_experts
    return Logits(logits.class_experts, Pair(base[:, :base_rows], novel[:, :, base_rows:]))
