"""The processes that train together under torchrun, or the one that trains alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
# The other ranks wait this long while the first one indexes a data set on a slow disk.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    hosts: Any = None
    """A gloo group, through which the hosts talk without waiting for their GPUs."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def shard(self) -> slice:
        """This rank's rows of a batch. Interleaving gives every rank the same mix of base and novel rows."""
        return slice(self.rank, None, self.size)

    @property
    def can_be_captured(self) -> bool:
        """A caller may bring a gloo group, whose collectives pass through the host and so fit in no CUDA graph."""
        return self.size == 1 or dist.get_backend() != "gloo"

    def gather_rows(self, features: Tensor) -> Tensor:
        """Every rank's features [V, n, D] as the global batch [V, N, D], with gradient."""
        return features if self.size == 1 else _GatherRows.apply(features, self)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def largest(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks, so that all take the same decision."""
        if self.size == 1:
            return list(numbers)
        shared = torch.tensor(numbers)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.hosts)
        return shared.tolist()

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.hosts)

    @contextmanager
    def first_rank_first(self) -> Iterator[None]:
        """The first rank does this block, and fills any cache, before the others start it."""
        if not self.is_first:
            self.barrier()
        yield
        if self.is_first:
            self.barrier()

    def share_buffers(self, module: torch.nn.Module) -> None:
        """Give every rank the first one's batch-norm statistics."""
        for buffer in module.buffers():
            self.share(buffer)

    def share(self, tensor: Tensor) -> None:
        """Give every rank the first one's values."""
        if self.size > 1:
            dist.broadcast(tensor, 0)


@contextmanager
def joined(device: torch.device) -> Iterator[World]:
    """The world that torchrun's variables describe."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World()
        return
    is_ours = not dist.is_initialized()
    if is_ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=_PATIENCE))
    finally:
        if is_ours:
            dist.destroy_process_group()


class _GatherRows(torch.autograd.Function):
    """Every rank computes the whole objective from the gathered rows, so no gradient needs to travel back."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, world: World) -> Tensor:
        ctx.world = world
        parts = [features.new_empty(features.shape) for _ in range(world.size)]
        dist.all_gather(parts, features.contiguous())
        return torch.stack(parts, 2).flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # DDP averages the ranks' encoder gradients, and the global batch's gradient is their sum.
        return grad[:, ctx.world.shard] * ctx.world.size, None
