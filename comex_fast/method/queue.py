"""Recent novel rows and their pseudo-labels."""

import torch
from torch import Tensor, nn


class Queue(nn.Module):
    """One granularity's FIFOs, one for each head and view. Its count stays on the device, so nothing waits."""

    feats: Tensor
    targets: Tensor
    count: Tensor

    def __init__(self, heads: int, views: int, size: int, proj_dim: int, clusters: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("feats", torch.zeros(heads, views, size, proj_dim))
        self.register_buffer("targets", torch.zeros(heads, views, size, clusters))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    @torch.no_grad()
    def push(self, feats: Tensor, targets: Tensor) -> Tensor:
        """Add feats [H, V, Nn, P] and targets [H, V, Nn, K], and say whether the queue is now full.

        Of more rows than it has room for, it keeps the last.
        """
        if feats.shape[2] > self.size:
            feats, targets = feats[:, :, -self.size :], targets[:, :, -self.size :]
        slots = (self.count + torch.arange(feats.shape[2], device=feats.device)) % self.size
        self.feats.index_copy_(2, slots, feats)
        self.targets.index_copy_(2, slots, targets)
        self.count.add_(feats.shape[2])
        return self.count >= self.size
