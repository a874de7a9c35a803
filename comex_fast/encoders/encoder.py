"""What every encoder offers."""

import copy
from collections import defaultdict
from itertools import chain, takewhile
from typing import Self

import torch
from torch import Tensor, nn

from comex_fast.encoders.ops import EncoderOps
from comex_fast.errors import InputError
from comex_fast.machine.flop import count_flop
from comex_fast.settings.groups import Preprocessing


class Encoder(nn.Module):
    """Images [N, 3, S, S], prepared as `preprocessing` says -> features [N, dim]."""

    def __init__(self, network: nn.Module, dim: int, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network, self.dim, self.preprocessing = network, dim, preprocessing
        self.fixed: list[nn.Module] = []
        """Layers that do not train, whose batch statistics must not move either."""
        self.behaviour = b""
        """Anything beyond its layers and weights that tells it from another encoder."""
        self.revision: str | None = None
        """Its commit on the hub."""
        self._flop: dict[tuple[int, bool], int] = {}

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def summary(self, images: Tensor, mirrors: bool = True) -> tuple[Tensor, Tensor]:
        """The features, and as float32 [N, any width] what it knows of classes that it was not trained on.

        The last layer is shaped by the base classes, so the layers before it join in where the network offers them.
        Square roots keep a few strong responses from outweighing the rest. With `mirrors`, an image's mirror counts as
        much as it.
        """
        views = [images, images.flip(3)] if mirrors else [images]
        if with_layers := getattr(self.network, "with_layers", None):
            features, layers = zip(*map(with_layers, views), strict=True)
            means = torch.stack(layers).float().mean(0)
            return features[0], means.abs().sqrt().copysign(means)
        features = tuple(map(self, views))
        return features[0], torch.stack(features).float().mean(0)

    def use(self, ops: EncoderOps) -> Self:
        if isinstance(getattr(self.network, "ops", None), EncoderOps):
            self.network.ops = ops  # type: ignore[assignment]
        return self

    def image_flop(self, size: int | None = None, *, trains: bool = False) -> int:
        """One image's pass, and back if it `trains`. It is counted on a copy, once for each size."""
        size = size or self.preprocessing.image_size
        if (size, trains) not in self._flop:
            own = copy.deepcopy(self).use(EncoderOps.on("torch")).train(trains)
            device = next(chain(own.parameters(), own.buffers()), torch.empty(0)).device
            images = torch.zeros(2, size, size, 3, device=device).permute(0, 3, 1, 2)  # A batch norm needs two.
            with torch.set_grad_enabled(trains), torch.random.fork_rng([device] if device.type == "cuda" else []):
                self._flop[size, trains] = count_flop(lambda: _both_ways(own(images))) // 2
        return self._flop[size, trains]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.fixed:
            layer.training = False
        return self

    def freeze_before(self, block: nn.Module) -> None:
        """Train only `block` and the layers that are registered after it."""
        self.fixed = list(takewhile(lambda layer: layer is not block, self.network.modules()))
        for layer in self.fixed:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)

    def blocks(self) -> list[nn.Module]:
        """The repeated unit of a transformer or a residual network, in order.

        It is the most numerous kind of list item that has several weight matrices, and that holds most parameters.
        """
        kinds: dict[type, list[nn.Module]] = defaultdict(list)
        for layer in self.network.modules():
            for item in layer if isinstance(layer, nn.Sequential | nn.ModuleList) else ():
                if type(item) is not nn.Sequential and sum(weight.ndim > 1 for weight in item.parameters()) > 1:
                    kinds[type(item)].append(item)
        large = [items for items in kinds.values() if 2 * sum(map(_size, items)) > _size(self.network)]
        return max(large, key=len, default=[])

    def fitting_size(self) -> int:
        """The side nearest to its own that whole patches cover. A transformer ignores whatever they leave over."""
        size = self.preprocessing.image_size
        first = next((layer for layer in self.network.modules() if isinstance(layer, nn.Conv2d)), None)
        if first is None or first.kernel_size != first.stride or first.padding not in ((0, 0), "valid"):
            return size
        patch = first.stride[0]
        return max(1, (size + patch // 2) // patch) * patch

    def channels_last(self) -> Self:
        return self.to(memory_format=torch.channels_last)


def check_steady(features: Tensor, again: Tensor, name: str) -> None:
    """For two passes over the same images, in evaluation mode."""
    if not torch.allclose(features, again, rtol=1e-3, atol=1e-4, equal_nan=True):
        raise InputError(f"cannot use {name}: it draws random numbers, so a picture has no one feature")


def _both_ways(features: Tensor) -> None:
    if features.requires_grad:
        features.sum().backward()


def _size(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters())
