"""The colour stage in one launch: uint8 crops in, the encoder's input out, and no float32 copy in between.

One program has a whole view, because contrast and equalising need statistics of all its pixels. So each program
branches around the operations that its view did not draw. Pixels are floats from 0 to 255, rounded after each step.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from comex_kernels import colour_rows
from comex_kernels.fused import colour_steps as steps
from comex_kernels.fused.launch import architecture, block, buffer, launch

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
    pointers = crop + STEP * pixels
    return [steps.as_float(tl.load(pointers + channel * PLANE, mask=pixels < AREA, other=0)) for channel in (0, 1, 2)]


@triton.jit
def _finish(
    rgb: tl.tuple, view: tl.tensor, pixels: tl.tensor, grain: tl.tensor, out: tl.tensor, mean: tl.tuple, gain: tl.tuple,
    AREA: tl.constexpr,
) -> None:  # fmt: skip
    """Add the grain, normalise, and store channels last in the type of `out`."""
    pointers, inside, noise = out + view * (3 * AREA) + 3 * pixels, pixels < AREA, 0.0
    if grain is not None:
        noise = tl.load(grain + view * AREA + pixels, mask=inside, other=0.0).to(tl.float32)
    for channel in tl.static_range(3):
        value = rgb[channel] * (gain[channel] / 255) + (noise - mean[channel]) * gain[channel]
        tl.store(pointers + channel, value, mask=inside)


@triton.jit
def _colour_kernel(
    crops: tl.tensor, colours: tl.tensor, grain: tl.tensor,
    planes: tl.tensor, half_blurred: tl.tensor, out: tl.tensor, mean: tl.tuple, gain: tl.tuple,
    H: tl.constexpr, W: tl.constexpr, ALLOWED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    view = tl.program_id(0).to(tl.int64)
    crop, row = crops + view * (3 * H * W), colours + view * COLUMNS
    jitters = steps.number(row, JITTER, ALLOWED[0]) > 0
    greys = steps.number(row, GREY, ALLOWED[1]) > 0
    solarised_share = steps.number(row, SOLARISE, ALLOWED[2])
    equalises = steps.number(row, EQUALISE, ALLOWED[3]) > 0
    sigma = steps.number(row, BLUR, ALLOWED[4])
    # These two look beyond one pixel, so their views pass through `planes`.
    is_staged = equalises | (sigma > 0)

    greys_sum = tl.zeros([BLOCK], tl.float32)
    if jitters:
        for start in range(0, H * W, BLOCK):
            pixels = _pixels(start, BLOCK)
            rgb = _read(crop, pixels, 3, 1, H * W)
            rgb = steps.run_chain(rgb, row + CHAIN_BEFORE_CONTRAST, 0.0)
            greys_sum += tl.where(pixels < H * W, steps.grey(rgb), 0.0)
    mean_grey = tl.sum(greys_sum) / (H * W)

    for start in range(0, H * W, BLOCK):
        pixels = _pixels(start, BLOCK)
        rgb = _read(crop, pixels, 3, 1, H * W)
        if jitters:
            rgb = [steps.nearest(255 * share) for share in steps.run_chain(rgb, row + WHOLE_CHAIN, mean_grey)]
        if greys:
            level = steps.nearest(steps.grey(rgb))
            rgb = level, level, level
        if solarised_share > 0:
            rgb = [steps.solarise(own, solarised_share) for own in rgb]
        if not is_staged:
            _finish(rgb, view, pixels, grain, out, mean, gain, H * W)
        elif planes is not None:
            staged = planes + view * (3 * H * W) + pixels
            for channel in tl.static_range(3):
                tl.store(staged + channel * H * W, steps.as_integer(rgb[channel]).to(tl.uint8), mask=pixels < H * W)

    if planes is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if is_staged:
            own = planes + view * (3 * H * W)
            tl.debug_barrier()
            if ALLOWED[3] and equalises:
                for channel in range(3):
                    steps.equalise(own + channel * (H * W), H * W, BLOCK)
            if ALLOWED[4] and sigma > 0:
                spare = half_blurred + view * (3 * H * W)
                steps.blur(own, spare, sigma, H, W, True)
                steps.blur(spare, own, sigma, H, W, False)
            for start in range(0, H * W, BLOCK):
                pixels = _pixels(start, BLOCK)
                rgb = _read(own, pixels, 1, H * W, H * W)
                _finish(rgb, view, pixels, grain, out, mean, gain, H * W)


def _output(crops: Tensor, *rest: Any) -> Tensor:
    count, _, height, width = crops.shape
    return buffer(crops, count, height, width, 3, dtype=rest[-1]).permute(0, 3, 1, 2)


@torch.library.custom_op("comex::colour_views", mutates_args=())
def forward(
    crops: Tensor, colours: Tensor, grain: Tensor | None, mean: Sequence[float], std: Sequence[float],
    allowed: Sequence[bool], dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """`allowed` says which of the five operations may be drawn, in the order of `Shares`."""
    out = _output(crops, dtype)
    count, _, height, width = crops.shape
    *_, may_equalise, may_blur = allowed
    planes = buffer(crops, *crops.shape, dtype=torch.uint8) if may_equalise or may_blur else None
    half_blurred = buffer(crops, *crops.shape, dtype=torch.int16) if may_blur else None
    registers = 64 if architecture(crops) == 90 else 80  # An H100 then holds 512 views at once. Others would spill.
    launch(
        _colour_kernel, count, crops.permute(0, 2, 3, 1).contiguous(), colours.contiguous(),
        None if grain is None else grain.contiguous(), planes, half_blurred, out,
        tuple(mean), tuple(1 / spread for spread in std), height, width, tuple(allowed),
        BLOCK=block(height * width, 1024, least=256), num_warps=8, maxnreg=registers,
    )  # fmt: skip
    return out


forward.register_fake(_output)


def colour_views(*args: Any) -> Tensor:
    *inputs, shares, dtype = args
    return forward(*inputs, [share > 0 for share in shares], dtype)
