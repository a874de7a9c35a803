"""Checks each Triton kernel against plain torch, on a run's own calls, before the run relies on it."""

import copy
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from comex_fast.config import Preprocessing
from comex_fast.data.loader import upload
from comex_fast.errors import InputError
from comex_fast.training.op_calls import Call, Calls
from comex_kernels import Backend

logger = logging.getLogger(__name__)
# Of the largest reference value. Half precision allows for the rounding of the gradient's own type.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 2e-2}
# Of the reference's norm. A rounding can tip one pixel across a ReLU or a threshold, so no bound holds for each.
_ENCODER_TOLERANCE = 2e-2
# The float32 reference of a whole batch would need more memory than training does.
_ENCODER_VIEWS = 32


def choose_backends(faults: dict[str, str], wanted: str) -> dict[str, Backend]:
    """The ops that must leave Triton, given their faults and the `--backend` setting."""
    for name, fault in faults.items():
        if wanted == "triton":
            raise InputError(f"--backend triton: the {name} kernel {fault}. --backend auto would replace it")
        logger.warning("The %s kernel %s. Its torch version replaces it", name, fault)
    return dict.fromkeys(faults, "torch")


def objective_faults(calls: Calls) -> dict[str, str]:
    """What is wrong with each of the objective's kernels that fails on these calls."""
    return _faults(calls, _compare_each_value)


def encoder_faults(calls: Calls) -> dict[str, str]:
    return _faults(calls, _compare_with_float32)


def crop_faults(preprocessing: Preprocessing, device: torch.device) -> dict[str, str]:
    """Tries a box that shrinks and a mirrored one that grows, in both layouts that decoders give."""
    size = preprocessing.image_size
    pixels = upload(np.random.default_rng(0).integers(256, size=(size + 9, size + 30, 3), dtype=np.uint8), device)
    pictures = [pixels.permute(2, 0, 1), pixels.permute(2, 0, 1).contiguous()]
    boxes = np.array([[[1, 2, size + 30, size + 9], [size - 1, 1, 0, size - 1]]])
    call = Call("resized_crops", (pictures, boxes, size, preprocessing.interpolation), {})

    def compare(call: Call) -> str | None:
        error = float((call.run("triton")[0].float() - call.run("torch")[0].float()).abs().max())
        return None if error <= 1 else f"differs from torch by {error:.0f} levels"

    return _faults({call.name: [call]}, compare)


def _faults(calls: Calls, compare: Callable[[Call], str | None]) -> dict[str, str]:
    faults = {}
    for name in calls:
        try:
            fault = next(filter(None, map(compare, calls[name])), None)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, ptxas and the driver each raise their own kinds.
            fault = f"would not run ({type(error).__name__}: {str(error).strip()[-300:]})"
        if fault:
            faults[name] = fault
    return faults


def _compare_each_value(call: Call) -> str | None:
    for index, (want, got) in enumerate(zip(_results(call, "torch"), _results(call, "triton"), strict=True)):
        error = float((got.float() - want.float()).abs().max())
        if not error <= _TOLERANCES[want.dtype] * float(want.abs().max()) + 1e-6:
            return f"differs from torch by {error:.2g} in {'a gradient' if index else 'its result'}"
    return None


def _compare_with_float32(call: Call) -> str | None:
    """Torch in half precision is no reference: it rounds before it pools, and so picks other winners."""
    expected = _results(_first_views(call, torch.float32), "torch")
    actual = _results(_first_views(call, call.args[0].dtype), "triton")
    for want, got in zip(expected, actual, strict=True):
        error, norm = float((got.float() - want.float()).norm()), float(want.float().norm())
        if not error <= _ENCODER_TOLERANCE * norm + 1e-6:
            return f"differs from torch by {error:.2g} in a result or gradient whose norm is {norm:.2g}"
    return None


def _first_views(call: Call, dtype: torch.dtype) -> Call:
    """The call on a few views, with a norm of its own, and with its activations and weight in `dtype`."""

    def shorten(arg: Any) -> Any:
        if isinstance(arg, nn.BatchNorm2d):
            return _varied_copy(arg)
        if not isinstance(arg, Tensor):
            return arg
        part = arg if isinstance(arg, nn.Parameter) else arg[:_ENCODER_VIEWS]
        if call.name == "colour_views":
            return part
        return part.detach().to(dtype).requires_grad_(arg.requires_grad)

    return call._replace(args=tuple(map(shorten, call.args)))


@torch.no_grad()
def _varied_copy(norm: nn.BatchNorm2d) -> nn.BatchNorm2d:
    """A new norm's bias is 0, which puts any pixel that equals the mean exactly on the ReLU's edge."""
    norm = copy.deepcopy(norm)
    ramp = torch.linspace(0.1, 0.4, norm.num_features, device=norm.bias.device)
    norm.weight.add_(ramp)
    norm.bias.sub_(ramp)
    return norm


def _results(call: Call, backend: Backend) -> list[Tensor]:
    """The op's results, then the gradient of a fixed random projection of them for each input that takes one."""
    outs = call.run(backend)
    if not outs[0].requires_grad:
        return list(outs)
    generator = torch.Generator(outs[0].device).manual_seed(0)
    weights = [torch.randn(out.shape, device=out.device, generator=generator).to(out.dtype) for out in outs]
    return [*(out.detach() for out in outs), *torch.autograd.grad(outs, call.leaves, weights)]
