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
from comex_fast.config import Config
from comex_fast.data.batching.colour import draw_colours
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.ops import EncoderOps
from comex_fast.machine.runtime import Runtime
from comex_fast.machine.transfer import upload
from comex_fast.methods.batch import Rows
from comex_fast.methods.method import Method
from comex_fast.methods.model import ModelWithHeads
from comex_fast.methods.ops import Ops
from comex_fast.settings.groups import Augmentation
from comex_fast.training.embedder import Embedder, view_groups
from comex_fast.training.phases import Phase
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


def method_trial(
    phase: Phase, model: ModelWithHeads, config: Config, ops: Ops
) -> tuple[Method, tuple[Tensor, Rows, Tensor | None]]:
    """The phase's method on a copy of the model, and a random batch for it."""
    sampler, device, experts = phase.sampler, model.device, copy.deepcopy(model.experts).train().requires_grad_()
    encoder = copy.deepcopy(model.encoder).use(EncoderOps.on("torch")) if config.own_method else None
    rng, shape = np.random.default_rng(0), (phase.views, phase.batch_rows, model.encoder.dim)
    features = upload(rng.standard_normal(shape, np.float32), device)
    labels = upload(rng.integers(experts.num_base, size=sampler.base_rows), device)
    images = features.new_zeros(()).expand(phase.augmentation.views, phase.batch_rows, 3, *[phase.full_size] * 2)
    batch = features, Rows.unplaced(labels, sampler.novel_rows), images if config.trains_on_images else None
    return phase.built(experts, encoder, config, ops), batch


def method_calls(method: Method, runtime: Runtime, features: Tensor, *rest: Any) -> Calls:
    """The `method` is spent on this."""
    calls: Calls = defaultdict(list)

    def record(name: str, *args: Any, **kwargs: Any) -> Tensor:
        calls[name].append(Call(name, tuple(map(_as_leaf, args)), kwargs))
        return getattr(comex_kernels, name)(*args, **kwargs, backend="torch")

    method.ops = Ops.of(lambda name: partial(record, name))
    method.prepare_trial()
    with runtime.autocast():
        method(features.detach().requires_grad_(), *rest)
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
