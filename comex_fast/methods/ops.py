"""The ops of the heads and the losses, each bound to a backend."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from comex_fast.encoders.ops import OpSet


@dataclass(frozen=True)
class Ops(OpSet):
    sinkhorn: Callable[..., Tensor]
    queue_aggregate: Callable[..., Tensor]
    cosine_logits: Callable[..., Tensor]
    swapped_cross_entropy: Callable[..., Tensor]
