"""The ops as an encoder calls them, each bound to a backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from torch import Tensor

import comex_kernels
from comex_kernels import Backend


class Backends(NamedTuple):
    usual: Backend
    exceptions: Mapping[str, Backend] = MappingProxyType({})

    def bound(self, name: str) -> Callable[..., Any]:
        """The op of that name in `comex_kernels`."""
        return partial(getattr(comex_kernels, name), backend=self.exceptions.get(name, self.usual))


@dataclass(frozen=True)
class OpSet:
    """Each field is the op of that name in `comex_kernels`."""

    @classmethod
    def on(cls, backend: Backend, **exceptions: Backend) -> Self:
        return cls.of(Backends(backend, exceptions).bound)

    @classmethod
    def of(cls, make: Callable[[str], Callable[..., Any]]) -> Self:
        return cls(*(make(field.name) for field in fields(cls)))


@dataclass(frozen=True)
class EncoderOps(OpSet):
    """Those from the crops to the features."""

    colour_views: Callable[..., Tensor]
    stem_convolution: Callable[..., Tensor]
    norm_relu_pool: Callable[..., tuple[Tensor, Tensor]]
    norm_relu: Callable[..., Tensor]
    norm_add_relu: Callable[..., tuple[Tensor, Tensor]]
