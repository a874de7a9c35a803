"""Discovery against targets that are balanced over the whole novel set, as in SeLa (Asano et al. 2020).

With many classes, a batch has too few rows of each for Sinkhorn to balance it. Stored targets also need no second view.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from comex_fast.config import Objective
from comex_fast.method.experts import Experts, Logits, Pair
from comex_fast.method.extensions import as_scalar, as_targets
from comex_fast.method.objective import Discovery, own_rows
from comex_fast.ops import Ops


class StoredDiscovery(Discovery):
    """The same experts and regulariser. Its `labels` go on with each novel row's place in the novel set."""

    targets: Tensor
    """[novel images, Cn + over-clusters]. They are all zero until they are first set."""

    def __init__(self, experts: Experts, settings: Objective, ops: Ops, base_rows: int, novel_images: int) -> None:
        super().__init__(experts, replace(settings, queue_size=0), ops)
        self.base_rows = base_rows
        self.register_buffer("targets", torch.zeros(novel_images, sum(experts.clusters)))

    def loss_as_one(self, features: Tensor, labels: Tensor) -> Tensor:
        """The classes' loss, and that of all the experts' summed logits, which otherwise lean towards the novel set."""
        (logits, *_), projections = self.experts(features, self.ops)
        labels, batch = self._for_hooks(features, labels, logits, projections)
        known, places = labels.tensor_split([self.base_rows])
        num_base, targets = self.experts.num_base, self.targets[places, : self.experts.num_novel]
        if batch is not None and self.own_targets is not None:
            targets = as_targets(self.own_targets(batch), targets)
        pairs = [pair for pair in own_rows(logits, self.base_rows) if pair is not None]
        apart = torch.stack([self._row_losses(pair, known, targets) for pair in pairs]).mean()
        wanted = torch.cat([one_hot(known, num_base + targets.shape[1]), pad(targets, (num_base, 0))])
        loss = apart - (wanted * (logits.summed() / self.settings.temperature).log_softmax(-1)).sum(-1).mean()
        return loss if batch is None or self.extra_loss is None else loss + as_scalar(self.extra_loss(batch))

    def _base_rows(self, labels: Tensor) -> int:
        return self.base_rows

    def _targets(self, granularities: list[Logits], projections: Tensor, labels: Tensor) -> list[Tensor]:
        """[Nn, K] for each granularity. Every head and view has the same."""
        return list(self.targets[labels[self.base_rows :]].split(self.experts.clusters, 1))

    def _row_losses(self, pair: Pair, labels: Tensor, targets: Tensor) -> Tensor:
        arguments = *pair, labels, targets, self.experts.num_base, self.settings.temperature
        return self.ops.swapped_cross_entropy(*arguments, label_smoothing=self.settings.label_smoothing)
