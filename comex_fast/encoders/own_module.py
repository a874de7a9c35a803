"""An encoder that a Python caller brings as an `nn.Module`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from comex_fast.encoders.encoder import Encoder, check_steady
from comex_fast.errors import InputError
from comex_fast.settings.groups import Preprocessing


class OwnEncoder(Encoder):
    """The module keeps its own layout and gets contiguous images, on which any `view` in its code works."""

    def __init__(self, module: nn.Module, preprocessing: Preprocessing) -> None:
        size = preprocessing.image_size
        images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
        try:
            with borrowed(module), torch.no_grad():
                features, again = (module.eval()(images.to(_device_of(module))) for _ in range(2))
        except Exception as error:  # The caller's code may raise anything.
            raise InputError(f"the encoder fails on images {list(images.shape)}: {error}") from error
        if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == len(images)):
            found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise InputError(f"the encoder must turn images {list(images.shape)} into a tensor [2, D], not {found}")
        check_steady(features, again, "the encoder")
        super().__init__(module, features.shape[1], preprocessing)
        # Its code can change while its weights do not. The rounding hides the order in which threads add.
        self.behaviour = features.cpu().bfloat16().float().numpy().tobytes()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.contiguous())

    def summary(self, images: Tensor, mirrors: bool = True) -> tuple[Tensor, Tensor]:
        return super().summary(images.contiguous(), mirrors)

    def channels_last(self) -> Self:
        return self


@contextmanager
def borrowed(module: nn.Module | None) -> Iterator[None]:
    """Afterwards the module is on its own device again, in its own modes, with the same parameters frozen."""
    if module is None:
        yield
        return
    device = _device_of(module)
    modes = [(layer, layer.training) for layer in module.modules()]
    trainable = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    try:
        yield
    finally:
        module.to(device)
        for layer, is_training in modes:
            layer.training = is_training
        for parameter, requires_grad in trainable:
            parameter.requires_grad_(requires_grad)


def _device_of(module: nn.Module) -> torch.device:
    return next(chain(module.parameters(), module.buffers()), torch.empty(0)).device
