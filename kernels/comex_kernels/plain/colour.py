"""The colour stage in plain torch. `comex_kernels.image_ops` documents and checks the arguments."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from comex_kernels import colour_rows as layout

Planes = tuple[Tensor, Tensor, Tensor]


def colour_views(
    crops: Tensor,
    colours: Tensor,
    grain: Tensor | None,
    mean: Sequence[float],
    std: Sequence[float],
    shares: layout.Shares,
    dtype: torch.dtype,
) -> Tensor:
    # One plane for each channel, because a loop over three interleaved channels is too short to vectorise.
    crops = torch.stack(crops.unbind(1), 1)
    for share, numbers, operation in (
        (shares.jitter, colours[:, layout.JITTER : layout.GREY], _jitter),
        (shares.grey, colours[:, layout.GREY, None], _to_grey),
        (shares.solarise, colours[:, layout.SOLARISE, None], _solarise),
        (shares.equalise, colours[:, layout.EQUALISE, None], _equalise),
        (shares.blur, colours[:, layout.BLUR, None], _blur),
    ):
        if share:
            crops = _where_drawn(crops, numbers, share, operation)
    return standardise(crops, mean, std, grain, dtype)


def standardise(
    crops: Tensor,
    mean: Sequence[float],
    std: Sequence[float],
    grain: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """uint8 [n, 3, H, W] -> the same shape in `dtype`, channels last."""
    channels = []
    for plane, centre, spread in zip(_planes(crops * (1 / 255)), mean, std, strict=True):
        noisy = plane if grain is None else plane + grain
        channels.append(((noisy - centre) * (1 / spread)).to(dtype))
    return torch.stack(channels, -1).permute(0, 3, 1, 2)


def _where_drawn(
    crops: Tensor, numbers: Tensor, probability: float, operation: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Apply an operation to the views whose first number is positive, and compute it for few others.

    It takes a fixed count of views, five standard deviations above the mean count that draws it. Less than once in
    100,000 batches, that leaves a view out.
    """
    views = len(crops)
    count = min(views, int(views * probability + 5 * (views * probability * (1 - probability)) ** 0.5) + 2)
    drawn, rows = numbers[:, 0].topk(count)
    chosen = crops[rows]
    changed = (operation(chosen * (1 / 255), numbers[rows].T[:, :, None, None]) * 255).round().to(torch.uint8)
    return crops.index_put((rows,), torch.where(drawn[:, None, None, None] > 0, changed, chosen))


def _jitter(images: Tensor, numbers: Tensor) -> Tensor:
    whole, before_contrast = numbers[1:].chunk(2)
    mean = _grey(_run_chain(_planes(images), before_contrast, 0.0)).mean((1, 2), keepdim=True)
    return torch.stack(_run_chain(_planes(images), whole, mean), 1)


def _to_grey(images: Tensor, _: Tensor) -> Tensor:
    return _grey(_planes(images))[:, None]


def _solarise(images: Tensor, numbers: Tensor) -> Tensor:
    return torch.where(images >= 1 - numbers[0, :, None], 1 - images, images)


def _planes(images: Tensor) -> Planes:
    return images[:, 0], images[:, 1], images[:, 2]


def _grey(planes: Planes) -> Tensor:
    return 0.299 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2]


def _run_chain(planes: Planes, chain: Tensor, mean: Tensor | float) -> Planes:
    for slot in range(layout.BLENDS):
        if slot == 3:
            planes = _shift_hue(planes, chain[-1])
        offset = chain[3 * slot + 1] * _grey(planes) + chain[3 * slot + 2] * mean
        red, green, blue = ((chain[3 * slot] * plane + offset).clamp(0, 1) for plane in planes)
        planes = red, green, blue
    return planes


def _shift_hue(planes: Planes, turn: Tensor) -> Planes:
    """Turn the HSV hue, which keeps each pixel's largest and smallest channel values."""
    red, green, blue = planes
    top = torch.maximum(torch.maximum(red, green), blue)
    chroma = top - torch.minimum(torch.minimum(red, green), blue)
    rise = torch.where(
        top == red, green - blue, torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = rise / chroma.clamp_min(1e-12) + 6 * turn  # In sixths of the circle.

    def channel(primary: int) -> Tensor:
        away = hue - primary
        distance = (away - 6 * (away * (1 / 6)).round()).abs()
        return top - chroma * (distance - 1).clamp(0, 1)

    return channel(0), channel(2), channel(4)


def _equalise(images: Tensor, _: Tensor) -> Tensor:
    """Flatten each channel's histogram by Pillow's rule."""
    levels = (images * 255).round().long().flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp_min(1)).clamp_max(255)
    return torch.where(step > 0, table.gather(2, levels), levels).reshape(images.shape) / 255


def _blur(images: Tensor, numbers: Tensor) -> Tensor:
    """A Gaussian along each axis in turn. Sums of shifted slices fuse under compilation; a convolution would not."""
    radius = layout.BLUR_RADIUS
    offsets = torch.arange(-radius, radius + 1, device=images.device).view(-1, 1, 1, 1, 1)
    weights = (-0.5 * (offsets / numbers[0, :, None].clamp_min(1e-3)) ** 2).softmax(0)
    weights = torch.where(weights > 1e-12, weights, 0)  # Subnormal numbers are very slow on Intel's cores.
    for axis in (3, 2):
        size = images.shape[axis]
        edges = images.narrow(axis, 0, 1), images.narrow(axis, size - 1, 1)
        first, last = (edge.repeat_interleave(radius, axis) for edge in edges)
        padded = torch.cat([first, images, last], axis)
        images = weights[radius] * padded.narrow(axis, radius, size)
        for shift in range(radius):
            pair = padded.narrow(axis, shift, size) + padded.narrow(axis, 2 * radius - shift, size)
            images = images + weights[shift] * pair
    return images
