"""What every encoder offers, and the ones that train from scratch."""

from collections import defaultdict
from itertools import pairwise, takewhile
from typing import Self

import torch
from torch import Tensor, nn

from comex_fast.config import Preprocessing
from comex_fast.method.resnet import ResNet18


class Encoder(nn.Module):
    """Images [N, 3, S, S], prepared as `preprocessing` says -> features [N, dim]."""

    def __init__(self, network: nn.Module, dim: int, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network, self.dim, self.preprocessing = network, dim, preprocessing
        self.fixed: list[nn.Module] = []
        """Layers that do not train, whose batch statistics must not move either."""

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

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

    def channels_last(self) -> Self:
        return self.to(memory_format=torch.channels_last)


def _size(layer: nn.Module) -> int:
    return sum(parameter.numel() for parameter in layer.parameters())


def resnet18(preprocessing: Preprocessing) -> Encoder:
    """The paper's encoder."""
    return Encoder(ResNet18(preprocessing.is_small), 512, preprocessing)


def smallnet(preprocessing: Preprocessing) -> Encoder:
    """Six convolutions for a CPU."""
    return _strided((64, 64, 128, 128, 256, 256), preprocessing)


def slimnet(preprocessing: Preprocessing) -> Encoder:
    """`smallnet` with a third of the arithmetic, for a CPU without bf16."""
    return _strided((32, 32, 64, 64, 128, 256), preprocessing)


def convnet(preprocessing: Preprocessing) -> Encoder:
    """Two convolutions, flattened: for tiny centred images, where a stroke's position tells the classes apart."""
    network = nn.Sequential(_convolution(3, 32, stride=1), _convolution(32, 32, stride=2), nn.Flatten())
    return Encoder(network, 32 * ((preprocessing.image_size + 1) // 2) ** 2, preprocessing)


def _strided(widths: tuple[int, ...], preprocessing: Preprocessing) -> Encoder:
    """Strides at once and never max-pools, as full-size maps and pooling cost a CPU more than they give."""
    layers = [_convolution(*pair, stride=2 - index % 2) for index, pair in enumerate(pairwise((3, *widths)))]
    # Pooled ReLUs all point one way. Uncentred, their cosines take a short run many epochs to pull apart.
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(widths[-1], affine=False)
    return Encoder(nn.Sequential(*layers, *pooling), widths[-1], preprocessing)


def _convolution(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


FROM_SCRATCH = {"resnet18": resnet18, "smallnet": smallnet, "slimnet": slimnet, "convnet": convnet}
