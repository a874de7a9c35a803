"""A first layer that is fitted once and never trained, as in airbench (Jordan 2024)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, unfold

# It keeps the weakest axes, which are mostly noise, from being blown up.
_NOISE = 5e-3


class PatchWhitening(nn.Module):
    """The main axes of the images' patches, at unit variance and in both signs. Neighbours overlap by two pixels.

    [N, 3, S, S] -> [N, channels, S / stride, S / stride]
    """

    filters: Tensor

    def __init__(self, channels: int, stride: int = 2) -> None:
        super().__init__()
        self.stride, side = stride, stride + 2
        self.register_buffer("filters", torch.randn(channels, 3, side, side) / (3 * side**2) ** 0.5)

    def forward(self, images: Tensor) -> Tensor:
        return conv2d(images, self.filters, stride=self.stride, padding=1).relu()

    def fit(self, images: Tensor) -> None:
        patches = unfold(images, self.filters.shape[-1], stride=self.stride).mT.flatten(0, 1).double()
        variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
        strongest = (axes / (variances + _NOISE).sqrt()).T.flip(0)[: len(self.filters) // 2]
        self.filters.copy_(torch.cat([strongest, -strongest]).view(self.filters.shape))
