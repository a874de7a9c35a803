"""Moves tensors between the host and the device, with as few waits as can be."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Nested = TypeVar("Nested")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(np.asarray(array, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def to_host(nested: Nested) -> Nested:
    """With every tensor on the CPU, after one wait for each card."""
    copies = tree_map_only(Tensor, lambda own: own.to("cpu", non_blocking=own.is_cuda), nested)
    for card in {leaf.device for leaf in tree_leaves(nested) if isinstance(leaf, Tensor) and leaf.is_cuda}:
        torch.cuda.current_stream(card).synchronize()
    return copies
