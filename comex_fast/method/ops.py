"""The four ops as the method calls them, each bound to a backend."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Self

from torch import Tensor

import comex_kernels
from comex_kernels import Backend


@dataclass(frozen=True)
class Ops:
    sinkhorn: Callable[..., Tensor]
    queue_aggregate: Callable[..., Tensor]
    cosine_logits: Callable[..., Tensor]
    swapped_cross_entropy: Callable[..., Tensor]

    @classmethod
    def on(cls, backend: Backend, **exceptions: Backend) -> Self:
        return cls(*(partial(getattr(comex_kernels, name), backend=exceptions.get(name, backend)) for name in OP_NAMES))


OP_NAMES = tuple(field.name for field in fields(Ops))
