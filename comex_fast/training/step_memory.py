"""Refuses a step that cannot fit, before any image is decoded for it."""

import torch
from torch import Tensor, nn

from comex_fast.machine.memory import check_step_fits
from comex_fast.machine.process import Machine
from comex_fast.methods.model import Model
from comex_fast.training.phases import Phase

_TRIAL_SIZE = 32


def check_encoder_step(model: Model, phase: Phase, machine: Machine, takes_any_size: bool) -> None:
    """The backward pass needs at least each trained convolution's output, which grows with the image's area."""
    layers = [layer for layer in model.encoder.modules() if isinstance(layer, nn.Conv2d) and layer.weight.requires_grad]
    numbers = [3 * _TRIAL_SIZE**2]

    def count(layer: nn.Module, inputs: object, output: Tensor) -> None:
        numbers.append(output.numel())

    if takes_any_size and machine.runtime.device.type == "cpu":
        hooks = [layer.register_forward_hook(count) for layer in layers]
        with torch.no_grad():
            model.encoder.eval()(torch.zeros(1, 3, _TRIAL_SIZE, _TRIAL_SIZE))
        for hook in hooks:
            hook.remove()
    each_view = sum(numbers) * phase.full_size**2 // _TRIAL_SIZE**2 * machine.runtime.dtype.itemsize
    check_step_fits(
        each_view, phase.augmentation.views * phase.batch_rows // machine.world.size, machine.runtime.device
    )
