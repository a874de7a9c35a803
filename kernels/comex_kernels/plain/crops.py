"""Resized crops in plain torch, one at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate


def resized_crops(pictures: Sequence[Tensor] | Tensor, boxes: np.ndarray, size: int, interpolation: str) -> Tensor:
    crops = pictures[0].new_empty(len(boxes), len(pictures), size, size, 3).movedim(-1, 2)
    for view, position in np.ndindex(*boxes.shape[:2]):
        left, top, right, bottom = boxes[view, position].tolist()
        region = pictures[position][None, :, top:bottom, min(left, right) : max(left, right)]
        resized = interpolate(region.to(torch.float32), size, mode=interpolation, antialias=True)[0]
        crops[view, position] = (resized.flip(-1) if left > right else resized).round_().clamp_(0, 255)
    return crops
