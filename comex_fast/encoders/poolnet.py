"""Encoders after airbench (Jordan 2024): whitened patches, and then convolutions with max-pools between them."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, normalize

from comex_fast.encoders import winograd
from comex_fast.encoders.ops import EncoderOps
from comex_fast.encoders.patch_whitening import PatchWhitening
from comex_kernels.layer_ops import is_fusable

_NORM_MOMENTUM = 0.2
# The deviation of the bell that weighs the middle of a map, as a share of its side.
_MIDDLE = 0.2


class Layer(NamedTuple):
    """A 3 x 3 convolution, a batch norm and a ReLU."""

    channels: int
    pools: bool = False
    """A max-pool comes before the norm."""
    has_shortcut: bool = False
    """The input of the layer before it is added to its output."""


class PoolNet(nn.Module):
    """Images [N, 3, S, S] -> features [N, dim]."""

    def __init__(self, patches: PatchWhitening, layers: Sequence[Layer]) -> None:
        super().__init__()
        self.patches, self.layers, self.dim = patches, tuple(layers), layers[-1].channels
        self.ops = EncoderOps.on("torch")
        widths = [len(patches.filters), *(layer.channels for layer in layers)]
        self.convolutions = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1, bias=False) for pair in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width, momentum=_NORM_MOMENTUM) for width in widths[1:])
        # Pooled ReLUs all point one way. Uncentred, their cosines take a short run many epochs to pull apart.
        self.centring = nn.BatchNorm1d(self.dim, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.centring(self._outputs(images)[-1].mean((1, 2)))

    def with_layers(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and side by side the root mean squares of the patches' channels and of every layer's.

        Each is taken over the whole map and over its middle. A picture's subject is mostly in the middle, so with both
        a whitening can take the background away.
        """
        outputs = self._outputs(images)
        return self.centring(outputs[-1].mean((1, 2))), torch.cat([_mean_squares(own) for own in outputs], 1).sqrt()

    def _outputs(self, images: Tensor) -> list[Tensor]:
        """[N, H, W, channels] for the patches and for each layer."""
        x = self.patches(images)
        # The maps are [H, W, N, C] for Winograd's convolution, and else [N, H, W, C].
        is_winograd = winograd.suits(x)
        first, down = (x.permute(2, 3, 0, 1), 0) if is_winograd else (x.permute(0, 2, 3, 1), 1)
        outputs = [first]
        for layer, convolution, norm in zip(self.layers, self.convolutions, self.norms, strict=True):
            if is_winograd:
                maps = winograd.convolve(outputs[-1].contiguous(), convolution.weight)[0]
            else:
                maps = convolution(outputs[-1].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            if layer.pools and maps.shape[down] > 1:
                maps = _max_pooled(maps, down)
            if is_fusable(norm) and not is_winograd:
                maps = self.ops.norm_relu(maps.permute(0, 3, 1, 2), norm).permute(0, 2, 3, 1)
            else:
                maps = torch.relu(norm(maps.flatten(0, 2)[:, :, None, None]).view(maps.shape))
            outputs.append(maps + outputs[-2] if layer.has_shortcut else maps)
        return [maps.permute(2, 0, 1, 3) for maps in outputs] if is_winograd else outputs


def _mean_squares(maps: Tensor) -> Tensor:
    """[N, H, W, C] -> [N, 2 C]"""
    windows = _windows(*maps.shape[1:3], maps.device, maps.dtype)
    return (windows @ (maps * maps).flatten(1, 2)).flatten(1)  # Autocast would take `square` to float32.


@cache
def _windows(height: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[2, height * width]: even weights and the bell's, which each sum to 1."""
    down, across = ((torch.arange(side, device=device) + 0.5) / side - 0.5 for side in (height, width))
    bell = (-(down[:, None] ** 2 + across**2) / (2 * _MIDDLE**2)).exp().flatten()
    return normalize(torch.stack([torch.ones_like(bell), bell]), p=1).to(dtype)


def _max_pooled(maps: Tensor, down: int) -> Tensor:
    """Over squares of 2 x 2 in the axis `down` and the next. The axes after those count as channels."""
    images = maps if down else maps.flatten(2)[None]
    pooled = max_pool2d(images.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    return pooled.reshape(*maps.shape[:down], *pooled.shape[1:3], *maps.shape[down + 2 :])
