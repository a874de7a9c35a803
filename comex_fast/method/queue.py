"""Recent novel rows and their pseudo-labels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Queue(nn.Module):
    """A FIFO for each granularity, head and view. Their shared count stays on the device, so nothing waits."""

    feats: Tensor
    cluster_targets: Tensor
    overcluster_targets: Tensor
    count: Tensor

    def __init__(self, heads: int, views: int, size: int, proj_dim: int, clusters: tuple[int, ...]) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("feats", torch.zeros(len(clusters), heads, views, size, proj_dim))
        self.register_buffer("cluster_targets", torch.zeros(heads, views, size, clusters[0]))
        self.register_buffer("overcluster_targets", torch.zeros(heads, views, size, clusters[1]))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    @property
    def targets(self) -> tuple[Tensor, Tensor]:
        return self.cluster_targets, self.overcluster_targets

    @torch.no_grad()
    def push(self, feats: Tensor, targets: Sequence[Tensor]) -> Tensor:
        """Add feats [2, H, V, Nn, P] and each granularity's targets [H, V, Nn, K]. Is the queue now full?

        Of more rows than it has room for, it keeps the last.
        """
        rows = min(feats.shape[-2], self.size)
        slots = (self.count + torch.arange(rows, device=feats.device)) % self.size
        for stored, new in zip((self.feats, *self.targets), (feats, *targets), strict=True):
            stored.index_copy_(stored.ndim - 2, slots, new[..., -rows:, :])
        self.count.add_(rows)
        return self.count >= self.size

    def fill_randomly(self) -> None:
        """For checks and benchmarks, which an unfilled queue would spare its work."""
        generator = torch.Generator(self.feats.device).manual_seed(0)
        self.feats.normal_(std=self.feats.shape[-1] ** -0.5, generator=generator)
        for targets in self.targets:
            targets.uniform_(0, 2 / targets.shape[-1], generator=generator)
        self.count.fill_(self.size)
