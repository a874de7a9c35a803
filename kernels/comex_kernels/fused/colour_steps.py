"""Each colour operation as a device function. Pixels are floats from 0 to 255, or a plane of uint8 in memory.

The threads of a program read what others of it have stored, so each pass over a plane ends with a barrier.
"""

import triton
import triton.language as tl

from comex_kernels import colour_rows

BLENDS = tl.constexpr(colour_rows.BLENDS)
BLUR_RADIUS = tl.constexpr(colour_rows.BLUR_RADIUS)
# Between the blur's two passes a level is kept in int16, in steps this fine.
_FINE_STEPS = tl.constexpr(128.0)
# A tap below this moves a pixel by under a hundredth of a level.
_LEAST_WEIGHT = tl.constexpr(2e-5)
# Adding this leaves a float32 no bits for a fraction. A card's own conversions run at an eighth of the rate.
_NO_FRACTION, _ITS_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)


@triton.jit
def number(row: tl.tensor, COLUMN: tl.constexpr, IS_ALLOWED: tl.constexpr) -> tl.tensor:
    """An operation's first number. Where it is a constant 0, the compiler drops that operation's code."""
    return tl.load(row + COLUMN) if IS_ALLOWED else tl.zeros([], tl.float32)


@triton.jit
def nearest(level: tl.tensor) -> tl.tensor:
    return (level + _NO_FRACTION) - _NO_FRACTION


@triton.jit
def as_float(level: tl.tensor) -> tl.tensor:
    return (level.to(tl.int32) + _ITS_BITS).to(tl.float32, bitcast=True) - _NO_FRACTION


@triton.jit
def as_integer(level: tl.tensor) -> tl.tensor:
    """The nearest."""
    return (level + _NO_FRACTION).to(tl.int32, bitcast=True) - _ITS_BITS


@triton.jit
def grey(rgb: tl.tuple) -> tl.tensor:
    return 0.299 * rgb[0] + 0.587 * rgb[1] + 0.114 * rgb[2]


@triton.jit
def solarise(level: tl.tensor, share: tl.tensor) -> tl.tensor:
    """Invert the brightest `share` of the range."""
    return tl.where(level * (1 / 255) >= 1 - share, 255 - level, level)


@triton.jit
def _clamp(value: tl.tensor) -> tl.tensor:
    """A card does this within the instruction before, but only between these bounds."""
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def _falloff(away: tl.tensor) -> tl.tensor:
    """How far a channel lies below the brightest, as a share of the chroma, at this distance from its own hue."""
    return _clamp(tl.abs(away - 6 * nearest(away * (1 / 6))) - 1)


@triton.jit
def _shift_hue(red: tl.tensor, green: tl.tensor, blue: tl.tensor, turn: tl.tensor) -> tl.tuple:
    top = tl.maximum(tl.maximum(red, green), blue)
    chroma = top - tl.minimum(tl.minimum(red, green), blue)
    rise = tl.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    rise = tl.where(top == red, green - blue, rise)
    hue = rise / tl.maximum(chroma, 1e-12) + 6 * turn  # In sixths of the circle.
    return [top - chroma * _falloff(hue - primary) for primary in (0, 2, 4)]


@triton.jit
def run_chain(rgb: tl.tuple, chain: tl.tensor, mean_grey: tl.tensor) -> tl.tuple:
    """From levels to shares of white, as `mean_grey` is. The whole program skips the steps that change nothing."""
    rgb = [level * (1 / 255) for level in rgb]
    for slot in tl.static_range(BLENDS):
        if slot == BLENDS // 2:
            turn = tl.load(chain + 3 * BLENDS)
            if turn != 0:
                rgb = _shift_hue(*rgb, turn)
        own = tl.load(chain + 3 * slot)
        if own != 1:
            offset = tl.load(chain + 3 * slot + 1) * grey(rgb) + tl.load(chain + 3 * slot + 2) * mean_grey
            rgb = [_clamp(own * share + offset) for share in rgb]
    return rgb


@triton.jit
def equalise(plane: tl.tensor, AREA: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Flatten a plane's histogram in place, by Pillow's rule."""
    bins = tl.arange(0, 256)
    counts = tl.where(bins == 0, AREA - tl.cdiv(AREA, BLOCK) * BLOCK, 0)  # The last block's padding counts as black.
    for start in range(0, AREA, BLOCK):
        pixels = start + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(plane + pixels, mask=pixels < AREA, other=0).to(tl.int32), 256)
    tl.debug_barrier()

    brightest = tl.max(tl.where(counts > 0, bins, 0))
    step = tl.sum(tl.where(bins < brightest, counts, 0)) // 255
    flattened = tl.minimum((tl.cumsum(counts) - counts + step // 2) // tl.maximum(step, 1), 255)
    table = tl.where(step > 0, flattened, bins)
    for start in range(0, AREA, BLOCK):
        pixels = start + tl.arange(0, BLOCK)
        levels = tl.load(plane + pixels, mask=pixels < AREA, other=0).to(tl.int32)
        tl.store(plane + pixels, tl.gather(table, levels, 0).to(tl.uint8), mask=pixels < AREA)
    tl.debug_barrier()


@triton.jit
def _both(before: tl.tensor, after: tl.tensor, offset: int) -> tl.tensor:
    return as_float(tl.load(before + offset).to(tl.int32) + tl.load(after + offset).to(tl.int32))


@triton.jit
def blur(
    source: tl.tensor, target: tl.tensor, sigma: tl.tensor, H: tl.constexpr, W: tl.constexpr, IS_DOWN: tl.constexpr
) -> None:
    """A Gaussian down three planes [H, W] into fine steps, or across them back into levels. Their edges repeat."""
    decay, step = -0.5 / tl.maximum(sigma * sigma, 1e-6), W if IS_DOWN else 1
    for tile in range(((H + 31) // 32) * ((W + 31) // 32)):
        rows = tile // tl.cdiv(W, 32) * 32 + tl.arange(0, 32)[:, None]
        cols = tile % tl.cdiv(W, 32) * 32 + tl.arange(0, 32)[None, :]
        y, x, weights = tl.minimum(rows, H - 1), tl.minimum(cols, W - 1), 1.0
        here, place, last = source + (y * W + x), y if IS_DOWN else x, H - 1 if IS_DOWN else W - 1
        totals = [as_float(tl.load(here + plane * H * W)) for plane in (0, 1, 2)]
        for shift in tl.static_range(1, BLUR_RADIUS + 1):
            weight = tl.exp(decay * (shift * shift))
            if weight > _LEAST_WEIGHT:
                before, after = here - tl.minimum(place, shift) * step, here + tl.minimum(last - place, shift) * step
                totals = [totals[plane] + weight * _both(before, after, plane * H * W) for plane in (0, 1, 2)]
                weights += 2 * weight
        gain = (_FINE_STEPS if IS_DOWN else 1 / _FINE_STEPS) / weights
        for plane in tl.static_range(3):
            levels = as_integer(totals[plane] * gain).to(target.dtype.element_ty)
            tl.store(target + (y * W + x) + plane * H * W, levels, mask=(rows < H) & (cols < W))
    tl.debug_barrier()
