"""Recent novel rows and their pseudo-labels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from comex_kernels import pack_queue


class Queue(nn.Module):
    """A FIFO for each granularity, head and view. Their shared count stays on the device, so nothing waits."""

    feats: Tensor
    cluster_targets: Tensor
    overcluster_targets: Tensor
    packed_clusters: Tensor
    packed_overclusters: Tensor
    count: Tensor

    def __init__(self, heads: int, views: int, size: int, proj_dim: int, clusters: tuple[int, ...]) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("feats", torch.zeros(len(clusters), heads, views, size, proj_dim))
        self.register_buffer("cluster_targets", torch.zeros(heads, views, size, clusters[0]))
        self.register_buffer("overcluster_targets", torch.zeros(heads, views, size, clusters[1]))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self._pack()
        self.register_load_state_dict_post_hook(Queue._pack)

    def _pack(self, *_: object) -> None:
        for name, feats, targets in zip(("clusters", "overclusters"), self.feats, self.targets, strict=True):
            self.register_buffer(f"packed_{name}", pack_queue(feats, targets, backend="torch"), persistent=False)

    @property
    def packed(self) -> tuple[Tensor | None, Tensor | None]:
        """Each granularity in the form that the kernels read. It is kept only on a card."""
        return (self.packed_clusters, self.packed_overclusters) if self.count.is_cuda else (None, None)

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
        for packed, own, new in zip(self.packed, feats, targets, strict=True):
            if packed is not None:
                packed.index_copy_(2, slots, pack_queue(own[:, :, -rows:], new[:, :, -rows:], backend="torch"))
        self.count.add_(rows)
        return self.count >= self.size

    def fill_randomly(self) -> None:
        """For checks and benchmarks, which an unfilled queue would spare its work."""
        generator = torch.Generator(self.feats.device).manual_seed(0)
        self.feats.normal_(std=self.feats.shape[-1] ** -0.5, generator=generator)
        for targets in self.targets:
            targets.uniform_(0, 2 / targets.shape[-1], generator=generator)
        self.count.fill_(self.size)
        self._pack()
