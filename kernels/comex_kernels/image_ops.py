"""The ops between decoded pictures and the encoder: what each computes, and the checks that both backends share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from comex_kernels.backends import KERNEL_DTYPES, Backend, select, select_for
from comex_kernels.colour_rows import COLUMNS, Shares


def resized_crops(
    pictures: Sequence[Tensor] | Tensor,
    boxes: np.ndarray,
    size: int,
    interpolation: str = "bilinear",
    *,
    backend: Backend = "auto",
) -> Tensor:
    """V square views of each of N pictures, resized with Pillow's antialiasing filters.

    Each picture is uint8 [3, H, W], with its own size and strides. Pictures of one size cost the host less as one
    tensor. `boxes` are integers on the host: left, top, right and bottom in pixels. A box whose left is beyond its
    right is mirrored.

    boxes [V, N, 4] -> uint8 [V, N, 3, size, size], channels last
    """
    if boxes.dtype.kind != "i" or boxes.shape[1:] != (len(pictures), 4) or not boxes.size:
        raise ValueError(f"{len(pictures)} pictures need integer boxes [V, N, 4], not {boxes.dtype} {boxes.shape}")
    if size < 1 or interpolation not in ("bilinear", "bicubic"):
        raise ValueError(f"size must be positive and interpolation bilinear or bicubic, not {size} and {interpolation}")
    distinct = [pictures[0]] if isinstance(pictures, Tensor) else pictures
    device, shapes = pictures[0].device, [tuple(picture.shape) for picture in distinct]
    for picture, shape in zip(distinct, shapes, strict=True):
        if picture.dtype != torch.uint8 or shape[:-2] != (3,) or picture.device != device:
            raise ValueError(f"each picture must be uint8 [3, H, W] on {device}, not {_describe(picture)}")
    _, heights, widths = np.array(shapes).T
    left, top, right, bottom = np.moveaxis(boxes, -1, 0)
    is_inside = (boxes >= 0).all(-1) & (np.maximum(left, right) <= widths) & (bottom <= heights)
    if not (is_inside & (left != right) & (top < bottom)).all():
        raise ValueError("each box must hold a pixel and lie inside its picture")
    return select_for(backend, device).resized_crops(pictures, boxes, size, interpolation)


def colour_views(
    crops: Tensor,
    colours: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    grain: Tensor | None = None,
    *,
    shares: Shares = Shares(),  # noqa: B008 (a tuple)
    dtype: torch.dtype = torch.float32,
    backend: Backend = "auto",
) -> Tensor:
    """Augment each view's colours as its row of `pack_colours` says, add `grain` [n, H, W], and normalise.

    The operations are torchvision's, in the order jitter, grey, solarise, equalise, blur, with 8-bit pixels between
    them. `grain`, `mean` and `std` are on a scale where white is 1. There is no gradient.

    crops uint8 [n, 3, H, W], colours float32 [n, numbers] -> `dtype` [n, 3, H, W], channels last
    """
    implementation = select(backend, colours=colours, grain=grain)
    if crops.dtype != torch.uint8 or crops.ndim != 4 or crops.shape[1] != 3 or crops.device != colours.device:
        raise ValueError(f"crops must be uint8 [n, 3, H, W] on {colours.device}, not {_describe(crops)}")
    if colours.dtype != torch.float32 or colours.shape != (len(crops), COLUMNS):
        raise ValueError(f"colours must be float32 [{len(crops)}, {COLUMNS}], not {_describe(colours)}")
    if grain is not None and grain.shape != crops[:, 0].shape:
        raise ValueError(f"grain must be [n, H, W] like the crops, not {_describe(grain)}")
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise ValueError(f"mean and std need three numbers each, those of std above 0, not {mean} and {std}")
    if dtype not in KERNEL_DTYPES:
        raise TypeError(f"dtype must be float32, float16 or bfloat16, not {dtype}")
    return implementation.colour_views(crops, colours, grain, mean, std, shares, dtype)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
