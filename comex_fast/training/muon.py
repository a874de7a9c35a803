"""Muon (Jordan et al. 2024), which suits the layers that a norm follows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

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
        places_of = defaultdict(list)
        for place, weight in enumerate(weights):
            places_of[weight.shape].append(place)
        self.alike = list(places_of.values())
        """The places of the weights of each shape. They share their products, which spares a GPU most launches."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.weights]
        scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        rate = self.rate
        decay: Any = _MOMENTUM
        if overflowed is not None:  # After an overflow, nothing moves.
            is_sound = overflowed.reshape(()) == 0
            rate, decay = rate * is_sound, torch.where(is_sound, _MOMENTUM, 1.0)
            for gradient in gradients:
                gradient.nan_to_num_(0, 0, 0)
            torch._foreach_mul_(gradients, is_sound / (1.0 if scale is None else scale.reshape(())))
        torch._foreach_mul_(self.momenta, decay)
        torch._foreach_add_(self.momenta, gradients)
        torch._foreach_add_(gradients, self.momenta, alpha=_MOMENTUM)

        taps, stepped, backwards = [], list[Tensor](), -rate.view(1)  # With an axis, it makes the product float32.
        for places in self.alike:
            own = [_taps(self.weights[place]) for place in places]
            weights, ahead = _stacked(own), _stacked([_taps(gradients[place]) for place in places])
            with self.autocast():
                updates = orthogonalised(ahead.flatten(2)).view(ahead.shape)
            lengths = vector_norm(weights, dim=(1, 2, 3, 4), keepdim=True).clamp_(min=1e-12)
            moved = torch.addcdiv(updates * backwards, weights, lengths, value=weights.shape[1] ** 0.5)
            taps += own
            stepped += moved.unbind()
        torch._foreach_copy_(taps, stepped)


def orthogonalised(matrices: Tensor) -> Tensor:
    """[B, R, C] with the same singular vectors, and singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT.contiguous()
    linear, cubic, quintic = _QUINTIC
    matrices = matrices / (vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    if matrices.is_cuda and torch.is_autocast_enabled("cuda"):  # Autocast would launch a cast for each use.
        matrices = matrices.to(torch.get_autocast_dtype("cuda"))
    for _ in range(_ROUNDS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


def muon_flop(weights: Sequence[Tensor]) -> int:
    """Of one step."""
    sides = (sorted(weight.flatten(1).shape) for weight in weights)
    return _ROUNDS * sum(2 * short**2 * (2 * long + short) for short, long in sides)


def _taps(weight: Tensor) -> Tensor:
    """[out, height, width, in], which for a weight in channels last is contiguous."""
    return weight.permute(0, 2, 3, 1) if weight.ndim == 4 else weight[:, None, None]


def _stacked(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]


def muon_weights(encoder: nn.Module) -> list[nn.Parameter]:
    """Those of the convolutions and linear layers that train, but for one that reads the pixels."""
    layers = (layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    weights = (layer.weight for layer in layers if getattr(layer, "in_channels", None) != 3)
    return list(dict.fromkeys(own for own in weights if isinstance(own, nn.Parameter) and own.requires_grad))
