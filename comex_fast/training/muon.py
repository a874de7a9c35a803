"""Muon (Jordan et al. 2024), for convolutions that a batch norm follows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

_MOMENTUM = 0.8
# Jordan's quintic, whose repetition brings all singular values near 1.
_QUINTIC = 3.4445, -4.7750, 2.0315
_ROUNDS = 3


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is made nearly orthogonal, so that weak directions learn as fast as strong ones.

    Each weight is held at a fixed length, which the norm after it ignores and which replaces weight decay. torch's own
    Muon takes only matrices, always computes in bf16, and makes a loss scaler wait for the device.
    """

    _step_supports_amp_scaling = True  # The scaler then hands over its tensors, in place of reading them.

    def __init__(
        self, weights: Sequence[nn.Parameter], rate: Tensor, autocast: Callable[[], AbstractContextManager]
    ) -> None:
        super().__init__(weights, {})
        self.weights, self.rate, self.autocast = weights, rate, autocast
        self.momenta = [torch.zeros_like(weight) for weight in weights]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for weight, momentum in zip(self.weights, self.momenta, strict=True):
            assert weight.grad is not None
            gradient = weight.grad if scale is None else weight.grad / scale
            moved = gradient.add(momentum, alpha=_MOMENTUM)
            # Channels last, this is a view.
            ahead = gradient.add(moved, alpha=_MOMENTUM).permute(0, 2, 3, 1)
            with self.autocast():
                update = orthogonalised(ahead.flatten(1)).view(ahead.shape).permute(0, 3, 1, 2)
            stepped = weight * (len(weight) ** 0.5 / weight.norm()) - self.rate * update.float()
            for stored, new in (momentum, moved), (weight, stepped):
                stored.copy_(new if overflowed is None else torch.where(overflowed > 0, stored, new))


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T.contiguous()
    linear, cubic, quintic = _QUINTIC
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def muon_weights(encoder: nn.Module) -> list[nn.Parameter]:
    """Those of the convolutions that train, but for one that reads the pixels."""
    layers = (layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels > 3)
    return [layer.weight for layer in layers if isinstance(layer.weight, nn.Parameter) and layer.weight.requires_grad]
