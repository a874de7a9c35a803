"""A first layer that is fitted once and never trained, as in airbench (Jordan 2024)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, unfold

_SIDE, _STRIDE = 4, 2
# It keeps the weakest axes, which are mostly noise, from being blown up.
_NOISE = 5e-3


class PatchWhitening(nn.Module):
    """Images [N, 3, S, S] -> [N, channels, S / 2, S / 2]: the patches' main axes at unit variance, in both signs."""

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("filters", torch.randn(channels, 3, _SIDE, _SIDE) / (3 * _SIDE**2) ** 0.5)

    def forward(self, images: Tensor) -> Tensor:
        return conv2d(images, self.filters, stride=_STRIDE, padding=1).relu()

    def fit(self, images: Tensor) -> None:
        patches = unfold(images.float().cpu(), _SIDE, stride=_STRIDE).mT.flatten(0, 1).double()
        variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
        strongest = (axes / (variances + _NOISE).sqrt()).T.flip(0)[: len(self.filters) // 2]
        self.filters.copy_(torch.cat([strongest, -strongest]).view(self.filters.shape))
