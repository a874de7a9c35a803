"""The ops as the method calls them, each bound to a backend."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

from torch import Tensor

import comex_kernels
from comex_kernels import Backend


@dataclass(frozen=True)
class OpSet:
    """Each field is the op of that name in `comex_kernels`."""

    @classmethod
    def on(cls, backend: Backend, **exceptions: Backend) -> Self:
        return cls.of(lambda name: partial(getattr(comex_kernels, name), backend=exceptions.get(name, backend)))

    @classmethod
    def of(cls, make: Callable[[str], Callable[..., Any]]) -> Self:
        return cls(*(make(field.name) for field in fields(cls)))


@dataclass(frozen=True)
class Ops(OpSet):
    """Those of the heads and objective."""

    sinkhorn: Callable[..., Tensor]
    queue_aggregate: Callable[..., Tensor]
    cosine_logits: Callable[..., Tensor]
    swapped_cross_entropy: Callable[..., Tensor]


@dataclass(frozen=True)
class EncoderOps(OpSet):
    """Those from the crops to the features."""

    colour_views: Callable[..., Tensor]
    stem_convolution: Callable[..., Tensor]
    norm_relu_pool: Callable[..., tuple[Tensor, Tensor]]
    norm_relu: Callable[..., Tensor]
    norm_add_relu: Callable[..., tuple[Tensor, Tensor]]
