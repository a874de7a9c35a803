"""Each colour operation as a device function. Pixels are floats from 0 to 255, or a plane of uint8 in memory.

The threads of a program read what others of it have stored, so each pass over a plane ends with a barrier.
"""

import triton
import triton.language as tl

from comex_kernels import colour_rows

BLENDS = tl.constexpr(colour_rows.BLENDS)
BLUR_RADIUS = tl.constexpr(colour_rows.BLUR_RADIUS)
# Between the blur's two passes a level is kept in int16, in steps this fine.
FINE_STEPS = tl.constexpr(128)
# A tap below this moves a pixel by under a hundredth of a level.
_LEAST_WEIGHT = tl.constexpr(2e-5)
# Adding this leaves a float32 no bits for a fraction. A card's own roundings and conversions run at an eighth of the rate.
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
def grey(red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    return 0.299 * red + 0.587 * green + 0.114 * blue


@triton.jit
def solarise(level: tl.tensor, share: tl.tensor) -> tl.tensor:
    """Invert the brightest `share` of the range."""
    return tl.where(level * (1 / 255) >= 1 - share, 255 - level, level)


@triton.jit
def _clamp(value: tl.tensor, top: float) -> tl.tensor:
    return tl.minimum(tl.maximum(value, 0.0), top)


@triton.jit
def _falloff(away: tl.tensor) -> tl.tensor:
    """How far a channel lies below the brightest, as a share of the chroma, at this distance from its own hue."""
    return _clamp(tl.abs(away - 6 * nearest(away * (1 / 6))) - 1, 1.0)


@triton.jit
def _shift_hue(red: tl.tensor, green: tl.tensor, blue: tl.tensor, turn: tl.tensor) -> tl.tuple:
    top = tl.maximum(tl.maximum(red, green), blue)
    chroma = top - tl.minimum(tl.minimum(red, green), blue)
    rise = tl.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    rise = tl.where(top == red, green - blue, rise)
    hue = rise / tl.maximum(chroma, 1e-9) + 6 * turn  # In sixths of the circle.
    return top - chroma * _falloff(hue), top - chroma * _falloff(hue - 2), top - chroma * _falloff(hue - 4)


@triton.jit
def run_chain(red: tl.tensor, green: tl.tensor, blue: tl.tensor, chain: tl.tensor, mean_grey: tl.tensor) -> tl.tuple:
    """Most of a chain's steps change nothing, and the whole program skips those."""
    for slot in tl.static_range(BLENDS):
        if slot == BLENDS // 2:
            turn = tl.load(chain + 3 * BLENDS)
            if turn != 0:
                red, green, blue = _shift_hue(red, green, blue, turn)
        own = tl.load(chain + 3 * slot)
        if own != 1:
            offset = tl.load(chain + 3 * slot + 1) * grey(red, green, blue) + tl.load(chain + 3 * slot + 2) * mean_grey
            red = _clamp(own * red + offset, 255.0)
            green = _clamp(own * green + offset, 255.0)
            blue = _clamp(own * blue + offset, 255.0)
    return red, green, blue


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
def blur_down(
    source: tl.tensor, target: tl.tensor, sigma: tl.tensor, gain: float, H: tl.constexpr, W: tl.constexpr
) -> None:
    """A Gaussian down a plane [H, W], whose edge repeats, stored as [W, H]. Neighbours in a row share their loads."""
    decay = -0.5 / tl.maximum(sigma * sigma, 1e-6)
    for tile in range(((H + 31) // 32) * ((W + 31) // 32)):
        rows = tile // tl.cdiv(W, 32) * 32 + tl.arange(0, 32)[:, None]
        cols = tile % tl.cdiv(W, 32) * 32 + tl.arange(0, 32)[None, :]
        top, inside, depths, weights = source + cols, cols < W, tl.minimum(rows, H - 1) * W, 1.0
        total = as_float(tl.load(top + depths, mask=inside, other=0))
        for shift in tl.static_range(1, BLUR_RADIUS + 1):
            weight = tl.exp(decay * (shift * shift))
            if weight > _LEAST_WEIGHT:
                above = tl.load(top + tl.maximum(depths - shift * W, 0), mask=inside, other=0)
                below = tl.load(top + tl.minimum(depths + shift * W, (H - 1) * W), mask=inside, other=0)
                total += weight * as_float(above.to(tl.int32) + below.to(tl.int32))
                weights += 2 * weight
        levels = as_integer(total * (gain / weights)).to(target.dtype.element_ty)
        tl.store(target + cols * H + rows, levels, mask=(rows < H) & inside)
    tl.debug_barrier()
