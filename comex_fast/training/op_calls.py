"""Records the calls that a step makes to the ops, so that each op can be checked by itself."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import comex_kernels
from comex_fast.config import Augmentation
from comex_fast.data.batching.colour import draw_colours
from comex_fast.data.batching.loader import upload
from comex_fast.encoders.encoder import Encoder
from comex_fast.machine.runtime import Runtime
from comex_fast.method.objective import Discovery, Pretraining
from comex_fast.ops import EncoderOps, Ops
from comex_fast.training.embedder import Embedder, view_groups
from comex_kernels import Backend


class Call(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, backend: Backend) -> tuple[Tensor, ...]:
        out = getattr(comex_kernels, self.name)(*self.args, **self.kwargs, backend=backend)
        return out if isinstance(out, tuple) else (out,)

    @property
    def leaves(self) -> list[Tensor]:
        """The tensors that take a gradient, those of a norm included."""
        tensors = [arg for arg in self.args if isinstance(arg, Tensor)]
        parameters = [parameter for arg in self.args if isinstance(arg, nn.Module) for parameter in arg.parameters()]
        return [tensor for tensor in tensors + parameters if tensor.requires_grad]


Calls = dict[str, list[Call]]


def objective_calls(objective: Pretraining | Discovery, features: Tensor, labels: Tensor, runtime: Runtime) -> Calls:
    calls: Calls = defaultdict(list)

    def record(name: str, *args: Any, **kwargs: Any) -> Tensor:
        calls[name].append(Call(name, tuple(map(_as_leaf, args)), kwargs))
        return getattr(comex_kernels, name)(*args, **kwargs, backend="torch")

    trial = copy.deepcopy(objective).to(runtime.device).train().requires_grad_()
    trial.ops = Ops.of(lambda name: partial(record, name))
    if isinstance(trial, Discovery) and trial.queue is not None:
        trial.queue.fill_randomly()
    with runtime.autocast():
        trial(features.detach().requires_grad_(), labels)
    return calls


def _as_leaf(arg: Any) -> Any:
    """A tensor's history belongs to the stream that made it, which a capture of its gradient must not wait for."""
    return arg.detach().requires_grad_(arg.requires_grad) if isinstance(arg, Tensor) else arg


def encoder_calls(
    encoder: Encoder, recipe: Augmentation, rows: int, runtime: Runtime, sizes: Sequence[int] = ()
) -> Calls:
    """One call of each op at each shape that a batch of random pictures gives it, at these sizes or the encoder's."""
    distinct: dict[tuple[str, torch.Size], Call] = {}

    def recorder(name: str) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            if (name, args[0].shape) not in distinct:
                # The pass keeps no graph. In training, every activation after the stem's input takes a gradient.
                is_activation = name.startswith("norm")
                own = (
                    arg.detach().requires_grad_() if is_activation and isinstance(arg, Tensor) else arg for arg in args
                )
                distinct[name, args[0].shape] = Call(name, tuple(own), kwargs)
            return getattr(comex_kernels, name)(*args, **kwargs, backend="torch")

        return record

    trial = Embedder(copy.deepcopy(encoder), [recipe for _, recipe in view_groups(recipe)]).train()
    with torch.no_grad(), runtime.autocast():
        for size in sizes or [encoder.preprocessing.image_size]:
            trial.use(EncoderOps.of(recorder))(*random_views(recipe, size, rows, runtime.device))
    calls: Calls = defaultdict(list)
    for call in distinct.values():
        calls[call.name].append(call)
    return calls


def random_views(recipe: Augmentation, size: int, rows: int, device: torch.device) -> list[Tensor]:
    """An `Embedder`'s inputs, with noise for pictures."""
    rng, crops, colours = np.random.default_rng(0), [], []
    for (views, group), side in zip(view_groups(recipe), (size, recipe.small_size), strict=False):
        crops.append(
            upload(rng.integers(256, size=(views, rows, side, side, 3), dtype=np.uint8), device).movedim(-1, 2)
        )
        colours.append(upload(draw_colours(rng, views, rows, group), device))
    return crops + colours
