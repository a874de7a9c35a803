"""The colour stage in one launch: uint8 crops in, the encoder's input out, and no float32 copy in between.

One program has a whole view, because contrast and equalising need statistics of all its pixels. So each program
branches around the operations that its view did not draw. Pixels are floats from 0 to 255, rounded after each step.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from comex_kernels import colour_rows
from comex_kernels.fused import colour_steps as steps
from comex_kernels.fused.launch import STREAMING_REGISTERS, block, buffer, launch

COLUMNS = tl.constexpr(colour_rows.COLUMNS)
JITTER = tl.constexpr(colour_rows.JITTER)
WHOLE_CHAIN = tl.constexpr(colour_rows.WHOLE_CHAIN)
CHAIN_BEFORE_CONTRAST = tl.constexpr(colour_rows.CHAIN_BEFORE_CONTRAST)
GREY = tl.constexpr(colour_rows.GREY)
SOLARISE = tl.constexpr(colour_rows.SOLARISE)
EQUALISE = tl.constexpr(colour_rows.EQUALISE)
BLUR = tl.constexpr(colour_rows.BLUR)


@triton.jit
def _pixels(start: int, BLOCK: tl.constexpr) -> tl.tensor:
    """Marked as scattered. Else the planes would get a layout of their own, and each pixel be computed for both."""
    return tl.max_contiguous(start + tl.arange(0, BLOCK), 1)


@triton.jit
def _read(crop: tl.tensor, pixels: tl.tensor, STEP: tl.constexpr, PLANE: tl.constexpr, AREA: tl.constexpr) -> tl.tuple:
    """`STEP` is from one pixel to the next, and `PLANE` from one channel to the next."""
    pointers, inside = crop + STEP * pixels, pixels < AREA
    red = tl.load(pointers, mask=inside, other=0)
    green = tl.load(pointers + PLANE, mask=inside, other=0)
    blue = tl.load(pointers + 2 * PLANE, mask=inside, other=0)
    return steps.as_float(red), steps.as_float(green), steps.as_float(blue)


@triton.jit
def _finish(
    red: tl.tensor, green: tl.tensor, blue: tl.tensor, view: tl.tensor, pixels: tl.tensor,
    grain: tl.tensor, out: tl.tensor, mean: tl.tuple, gain: tl.tuple, AREA: tl.constexpr,
) -> None:  # fmt: skip
    """Add the grain, normalise, and store channels last in the type of `out`."""
    pointers, inside, noise = out + view * (3 * AREA) + 3 * pixels, pixels < AREA, 0.0
    if grain is not None:
        noise = tl.load(grain + view * AREA + pixels, mask=inside, other=0.0).to(tl.float32)
    tl.store(pointers, red * (gain[0] / 255) + (noise - mean[0]) * gain[0], mask=inside)
    tl.store(pointers + 1, green * (gain[1] / 255) + (noise - mean[1]) * gain[1], mask=inside)
    tl.store(pointers + 2, blue * (gain[2] / 255) + (noise - mean[2]) * gain[2], mask=inside)


@triton.jit
def _colour_kernel(
    crops: tl.tensor, colours: tl.tensor, grain: tl.tensor,
    planes: tl.tensor, half_blurred: tl.tensor, out: tl.tensor, mean: tl.tuple, gain: tl.tuple,
    H: tl.constexpr, W: tl.constexpr, MAY_JITTER: tl.constexpr, MAY_GREY: tl.constexpr, MAY_SOLARISE: tl.constexpr,
    MAY_EQUALISE: tl.constexpr, MAY_BLUR: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    view = tl.program_id(0).to(tl.int64)
    crop, row = crops + view * (3 * H * W), colours + view * COLUMNS
    jitters = steps.number(row, JITTER, MAY_JITTER) > 0
    greys = steps.number(row, GREY, MAY_GREY) > 0
    solarised_share = steps.number(row, SOLARISE, MAY_SOLARISE)
    equalises = steps.number(row, EQUALISE, MAY_EQUALISE) > 0
    sigma = steps.number(row, BLUR, MAY_BLUR)
    # These two look beyond one pixel, so their views pass through `planes`.
    is_staged = equalises | (sigma > 0)

    greys_sum = tl.zeros([BLOCK], tl.float32)
    if jitters:
        for start in range(0, H * W, BLOCK):
            pixels = _pixels(start, BLOCK)
            red, green, blue = _read(crop, pixels, 3, 1, H * W)
            red, green, blue = steps.run_chain(red, green, blue, row + CHAIN_BEFORE_CONTRAST, 0.0)
            greys_sum += tl.where(pixels < H * W, steps.grey(red, green, blue), 0.0)
    mean_grey = tl.sum(greys_sum) / (H * W)

    for start in range(0, H * W, BLOCK):
        pixels = _pixels(start, BLOCK)
        red, green, blue = _read(crop, pixels, 3, 1, H * W)
        if jitters:
            red, green, blue = steps.run_chain(red, green, blue, row + WHOLE_CHAIN, mean_grey)
            red, green, blue = steps.nearest(255 * red), steps.nearest(255 * green), steps.nearest(255 * blue)
        if greys:
            red = steps.nearest(steps.grey(red, green, blue))
            green, blue = red, red
        if solarised_share > 0:
            red = steps.solarise(red, solarised_share)
            green = steps.solarise(green, solarised_share)
            blue = steps.solarise(blue, solarised_share)
        if not is_staged:
            _finish(red, green, blue, view, pixels, grain, out, mean, gain, H * W)
        elif planes is not None:
            staged = planes + view * (3 * H * W) + pixels
            tl.store(staged, steps.as_integer(red).to(tl.uint8), mask=pixels < H * W)
            tl.store(staged + H * W, steps.as_integer(green).to(tl.uint8), mask=pixels < H * W)
            tl.store(staged + 2 * H * W, steps.as_integer(blue).to(tl.uint8), mask=pixels < H * W)

    if planes is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if is_staged:
            own = planes + view * (3 * H * W)
            tl.debug_barrier()
            if MAY_EQUALISE and equalises:
                for channel in range(3):
                    steps.equalise(own + channel * (H * W), H * W, BLOCK)
            if MAY_BLUR and sigma > 0:
                spare = half_blurred + view * (3 * H * W)
                steps.blur(own, spare, sigma, H, W, True)
                steps.blur(spare, own, sigma, H, W, False)
            for start in range(0, H * W, BLOCK):
                pixels = _pixels(start, BLOCK)
                red, green, blue = _read(own, pixels, 1, H * W, H * W)
                _finish(red, green, blue, view, pixels, grain, out, mean, gain, H * W)


def _output(
    crops: Tensor, colours: Tensor, grain: Tensor | None, mean: Sequence[float], std: Sequence[float],
    allowed: Sequence[bool], dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    count, _, height, width = crops.shape
    return buffer(crops, count, height, width, 3, dtype=dtype).permute(0, 3, 1, 2)


@torch.library.custom_op("comex::colour_views", mutates_args=())
def forward(
    crops: Tensor, colours: Tensor, grain: Tensor | None, mean: Sequence[float], std: Sequence[float],
    allowed: Sequence[bool], dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """`allowed` says which of the five operations may be drawn, in the order of `Shares`."""
    out = _output(crops, colours, grain, mean, std, allowed, dtype)
    count, _, height, width = crops.shape
    *_, may_equalise, may_blur = allowed
    planes = buffer(crops, *crops.shape, dtype=torch.uint8) if may_equalise or may_blur else None
    half_blurred = buffer(crops, *crops.shape, dtype=torch.int16) if may_blur else None
    launch(
        _colour_kernel, count, crops.permute(0, 2, 3, 1).contiguous(), colours.contiguous(),
        None if grain is None else grain.contiguous(), planes, half_blurred, out,
        tuple(mean), tuple(1 / spread for spread in std), height, width, *allowed,
        BLOCK=block(height * width, 1024, least=256), num_warps=8, maxnreg=STREAMING_REGISTERS,
    )  # fmt: skip
    return out


forward.register_fake(_output)


def colour_views(
    crops: Tensor,
    colours: Tensor,
    grain: Tensor | None,
    mean: Sequence[float],
    std: Sequence[float],
    shares: colour_rows.Shares,
    dtype: torch.dtype,
) -> Tensor:
    return forward(crops, colours, grain, mean, std, [share > 0 for share in shares], dtype)
