"""Checks each Triton kernel against plain torch, at a run's own shapes, before the run relies on it."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import comex_kernels
from comex_fast.errors import InputError
from comex_fast.method.objective import Discovery, Pretraining
from comex_fast.method.ops import OP_NAMES, Ops
from comex_fast.training.runtime import Runtime
from comex_kernels import Backend

logger = logging.getLogger(__name__)
Call = tuple[tuple[Any, ...], dict[str, Any]]
# Of the largest reference value. Half precision allows for the rounding of the gradient's own type.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 2e-2}


def choose_backends(faults: dict[str, str], wanted: str) -> dict[str, Backend]:
    """The ops that must leave Triton, given `kernel_faults` and the `--backend` setting."""
    for name, fault in faults.items():
        if wanted == "triton":
            raise InputError(f"--backend triton: the {name} kernel {fault}. --backend auto would replace it")
        logger.warning("The %s kernel %s. Its torch version replaces it", name, fault)
    return dict.fromkeys(faults, "torch")


def kernel_faults(
    objective: Pretraining | Discovery, features: Tensor, labels: Tensor, runtime: Runtime
) -> dict[str, str]:
    """What is wrong with each kernel that fails on the calls that `objective` makes for this batch."""
    faults = {}
    for name, calls in _record_calls(objective, features, labels, runtime).items():
        try:
            fault = next(filter(None, (_compare(getattr(comex_kernels, name), *call) for call in calls)), None)
        except Exception as error:  # Triton, ptxas and the driver each raise their own kinds.
            fault = f"would not run ({type(error).__name__}: {str(error).strip()[-300:]})"
        if fault:
            faults[name] = fault
    return faults


def _record_calls(
    objective: Pretraining | Discovery, features: Tensor, labels: Tensor, runtime: Runtime
) -> dict[str, list[Call]]:
    calls: dict[str, list[Call]] = defaultdict(list)

    def record(name: str, *args: Any, **kwargs: Any) -> Tensor:
        calls[name].append((args, kwargs))
        return getattr(comex_kernels, name)(*args, **kwargs, backend="torch")

    trial = copy.deepcopy(objective).to(runtime.device).train().requires_grad_()
    trial.ops = Ops(*(partial(record, name) for name in OP_NAMES))
    if isinstance(trial, Discovery) and trial.queue is not None:
        trial.queue.fill_randomly()
    with runtime.autocast():
        trial(features.detach().requires_grad_(), labels)
    return calls


def _compare(op: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    expected, actual = (_results(op, args, kwargs, backend) for backend in ("torch", "triton"))
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        error = float((got.float() - want.float()).abs().max())
        if not error <= _TOLERANCES[want.dtype] * float(want.abs().max()) + 1e-6:
            return f"differs from torch by {error:.2g} in {'a gradient' if index else 'its result'}"
    return None


def _results(op: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], backend: str) -> list[Tensor]:
    """The op's result, then the gradient of a fixed random projection of it for each input that takes one."""
    inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    out = op(*args, **kwargs, backend=backend)
    if not out.requires_grad:
        return [out]
    weights = torch.randn(out.shape, device=out.device, generator=torch.Generator(out.device).manual_seed(0))
    return [out.detach(), *torch.autograd.grad(out, inputs, weights)]
