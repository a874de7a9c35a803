"""The model's tensors under the names that the official ComEx and UNO checkpoints use."""

import torch
from torch import Tensor

from comex_fast.errors import InputError
from comex_fast.methods.experts import Experts
from comex_fast.methods.model import ModelWithHeads

PRETRAINED_MODULES = ("encoder.", "head_base.")
_FROM_UNO = {"head_lab": "head_base", "head_unlab": "head_novel", "head_unlab_over": "head_novel_over"}


def model_tensors(model: ModelWithHeads) -> dict[str, Tensor]:
    """Views that share memory with the model, so copying into them loads a checkpoint."""
    return model.encoder.network.state_dict(prefix="encoder.") | expert_tensors(model.experts)


def official_state(model: ModelWithHeads) -> dict[str, Tensor]:
    """A state dict that the official model loads strictly."""
    if type(model.experts) is not Experts:
        raise InputError("that format has no place for SimGCD's heads; export the run as onnx or encoder")
    state = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in model_tensors(model).items()
    }
    # With a fixed momentum, batch norm never reads its count of batches.
    counts = [name.replace("running_mean", "num_batches_tracked") for name in state if name.endswith("running_mean")]
    return {name: torch.tensor(0) for name in counts} | state


def expert_tensors(experts: Experts) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {"head_base.prototypes.weight": experts.base_class}
    if experts.base_batch is not None:
        tensors["head_batch_base.prototypes.weight"] = experts.base_batch

    mlps = experts.projectors
    layers = {
        "0.weight": mlps.hidden_weight.unflatten(0, (mlps.count, -1)),
        "0.bias": mlps.hidden_bias.view(mlps.count, -1),
        "1.weight": mlps.norm_weight.view(mlps.count, -1),
        "1.bias": mlps.norm_bias.view(mlps.count, -1),
        "1.running_mean": mlps.running_mean.view(mlps.count, -1),
        "1.running_var": mlps.running_var.view(mlps.count, -1),
        "3.weight": mlps.out_weight,
        "3.bias": mlps.out_bias.view(mlps.count, -1),
    }
    prefixes = {"class": "head_novel", "batch": "head_batch_novel"}
    names = [prefixes[kind] + suffix for suffix in ("", "_over") for kind in experts.kinds]
    for index, (name, prototypes) in enumerate(zip(names, experts.novel, strict=True)):
        for head in range(experts.num_heads):
            tensors[f"{name}.prototypes.{head}.prototypes.weight"] = prototypes[head]
            for layer, stack in layers.items():
                tensors[f"{name}.projectors.{head}.mlp.{layer}"] = stack[index * experts.num_heads + head]
    return {name: tensor.detach() for name, tensor in tensors.items()}


def comex_name(name: str) -> str:
    """ComEx's name for a tensor of a ComEx or UNO checkpoint."""
    module, dot, rest = name.partition(".")
    return _FROM_UNO.get(module, module) + dot + rest
