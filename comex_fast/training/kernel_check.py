"""Checks each Triton kernel against plain torch, on a run's own calls, before the run relies on it."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from comex_fast.errors import InputError
from comex_fast.machine.transfer import upload
from comex_fast.settings.groups import Preprocessing
from comex_fast.training.op_calls import Call, Calls
from comex_fast.training.trial_process import tried_apart
from comex_fast.training.verdicts import Verdict
from comex_kernels import Backend
from comex_kernels.backends import triton_is_interpreted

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


def method_faults(calls: Calls, cache_dir: Path | None = None) -> dict[str, str]:
    """What is wrong with each of a method's kernels that fails on these calls.

    With a `cache_dir`, a card skips the checks that have passed before.
    """
    return _faults(calls, _compare_each_value, cache_dir)


def encoder_faults(calls: Calls, cache_dir: Path | None = None) -> dict[str, str]:
    shortened = {name: [(_first_views(call), len(call.args[0])) for call in calls[name]] for name in calls}
    return _faults(shortened, _compare_with_float32, cache_dir)


def crop_faults(preprocessing: Preprocessing, device: torch.device, cache_dir: Path | None = None) -> dict[str, str]:
    """Tries a box that shrinks and a mirrored one that grows, in both layouts that decoders give."""
    size = preprocessing.image_size
    pixels = upload(np.random.default_rng(0).integers(256, size=(size + 9, size + 30, 3), dtype=np.uint8), device)
    layouts = [[pixels.permute(2, 0, 1)] * 2, [pixels.permute(2, 0, 1).contiguous()] * 2]
    boxes = np.array([[[1, 2, size + 30, size + 9], [size - 1, 1, 0, size - 1]]])
    calls = [Call("resized_crops", (own, boxes, size, preprocessing.interpolation), {}) for own in layouts]
    return _faults({"resized_crops": calls}, _compare_levels, cache_dir)


def _faults(
    trials: Mapping[str, Sequence[Any]], compare: Callable[[Any], str | None], cache_dir: Path | None
) -> dict[str, str]:
    faults = {}
    for name, own in trials.items():
        trial, device = partial(_first_fault, compare), _device_of(own)
        verdict = Verdict.on(own, device, cache_dir) if cache_dir and _can_spoil(device) else None
        if verdict and verdict.has_passed():
            continue
        if fault := tried_apart(trial, own, device) if _can_spoil(device) else trial(own):
            faults[name] = fault
        elif verdict:
            verdict.note_pass()
    return faults


def _device_of(nested: Any) -> torch.device:
    return next(leaf.device for leaf in tree_leaves(nested) if isinstance(leaf, Tensor))


def _can_spoil(device: torch.device) -> bool:
    return device.type == "cuda" and not triton_is_interpreted()


def _first_fault(compare: Callable[[Any], str | None], trials: Sequence[Any]) -> str | None:
    try:
        return next(filter(None, map(compare, trials)), None)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, ptxas and the driver each raise their own kinds.
        return f"would not run ({type(error).__name__}: {str(error).strip()[-300:]})"


def _compare_levels(call: Call) -> str | None:
    error = float((call.run("triton")[0].float() - call.run("torch")[0].float()).abs().max())
    return None if error <= 1 else f"differs from torch by {error:.0f} levels"


def _compare_each_value(call: Call) -> str | None:
    for index, (want, got) in enumerate(zip(_results(call, "torch"), _results(call, "triton"), strict=True)):
        error = float((got.float() - want.float()).abs().max())
        if not error <= _TOLERANCES[want.dtype] * float(want.abs().max()) + 1e-6:
            return f"differs from torch by {error:.2g} in {'a gradient' if index else 'its result'}"
    return None


def _compare_with_float32(trial: tuple[Call, int]) -> str | None:
    """The call is on a few views. They are repeated to a whole batch, because each shape is a kernel of its own.

    Torch in half precision is no reference: it rounds before it pools, and so picks other winners.
    """
    call, views = trial
    repeats = views // len(call.args[0])
    expected = _results(_changed(call, lambda part: part.float() if part.is_floating_point() else part), "torch")
    whole = _changed(call, lambda part: torch.cat([part] * repeats), with_weights=False)
    actual = _results(whole, "triton", repeats)
    for want, got in zip(expected, actual, strict=True):
        error, norm = float((got.float() - want.float()).norm()), float(want.float().norm())
        if not error <= _ENCODER_TOLERANCE * norm + 1e-6:
            return f"differs from torch by {error:.2g} in a result or gradient whose norm is {norm:.2g}"
    return None


def _first_views(call: Call) -> Call:
    """On a number of views that divides the batch's, with a norm of its own, and a weight of the activations' type."""
    views, dtype = len(call.args[0]), call.args[0].dtype
    count = max(count for count in range(1, _ENCODER_VIEWS + 1) if views % count == 0)
    call = _changed(call, lambda part: part[:count].clone(), with_weights=False)
    call = call._replace(args=tuple(_varied_copy(arg) if isinstance(arg, nn.BatchNorm2d) else arg for arg in call.args))
    return call if call.name == "colour_views" else _changed(call, lambda part: part.to(dtype))


def _changed(call: Call, change: Callable[[Tensor], Tensor], with_weights: bool = True) -> Call:
    """With each tensor of views changed, and unless told otherwise the stem's weight."""

    def own(place: int, arg: Any) -> Any:
        is_weight = call.name == "stem_convolution" and place == 1
        if not isinstance(arg, Tensor) or (is_weight and not with_weights):
            return arg
        return change(arg.detach()).requires_grad_(arg.requires_grad)

    return call._replace(args=tuple(starmap(own, enumerate(call.args))))


@torch.no_grad()
def _varied_copy(norm: nn.BatchNorm2d) -> nn.BatchNorm2d:
    """A new norm's bias is 0, which puts any pixel that equals the mean exactly on the ReLU's edge."""
    norm = copy.deepcopy(norm)
    ramp = torch.linspace(0.1, 0.4, norm.num_features, device=norm.bias.device)
    norm.weight.add_(ramp)
    norm.bias.sub_(ramp)
    return norm


def _results(call: Call, backend: Backend, repeats: int = 1) -> list[Tensor]:
    """The op's results, then the gradient of a fixed random projection of them for each input that takes one.

    Where the views are repeated, these are as for one repeat: the last for those of views, and the mean for weights.
    """
    outs, views = call.run(backend), len(call.args[0]) // repeats
    results = [out.detach() if repeats == 1 else out.detach()[-views:] for out in outs]
    if not outs[0].requires_grad:
        return results
    generator = torch.Generator(outs[0].device).manual_seed(0)
    weights = [torch.randn(own.shape, device=own.device, generator=generator).to(own.dtype) for own in results]
    grads = torch.autograd.grad(outs, call.leaves, [torch.cat([weight] * repeats) for weight in weights])
    if repeats == 1:
        return [*results, *grads]
    has_views = [call.name != "stem_convolution" and grad.ndim == 4 for grad in grads]
    return [*results, *(grad[-views:] if own else grad / repeats for grad, own in zip(grads, has_views, strict=True))]
