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


@triton.jit
def number(row: tl.tensor, COLUMN: tl.constexpr, IS_ALLOWED: tl.constexpr) -> tl.tensor:
    """An operation's first number. Where it is a constant 0, the compiler drops that operation's code."""
    return tl.load(row + COLUMN) if IS_ALLOWED else tl.zeros([], tl.float32)


@triton.jit
def nearest(level: tl.tensor) -> tl.tensor:
    return tl.floor(level + 0.5)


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
    for slot in tl.static_range(BLENDS):
        if slot == BLENDS // 2:
            red, green, blue = _shift_hue(red, green, blue, tl.load(chain + 3 * BLENDS))
        own = tl.load(chain + 3 * slot)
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
def _blur_pass(
    source: tl.tensor, target: tl.tensor, sigma: tl.tensor, gain: float,
    AREA: tl.constexpr, STRIDE: tl.constexpr, LENGTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A Gaussian along the axis that has this stride and length. The edge repeats."""
    decay = -0.5 / tl.maximum(sigma * sigma, 1e-6)
    for start in range(0, AREA, BLOCK):
        pixels = start + tl.arange(0, BLOCK)
        position = pixels // STRIDE % LENGTH
        total, weights = tl.zeros([BLOCK], tl.float32), 0.0
        for shift in tl.static_range(-BLUR_RADIUS, BLUR_RADIUS + 1):
            weight = tl.exp(decay * (shift * shift))
            moved = tl.minimum(tl.maximum(position + shift, 0), LENGTH - 1) - position
            total += weight * tl.load(source + pixels + moved * STRIDE, mask=pixels < AREA, other=0).to(tl.float32)
            weights += weight
        tl.store(target + pixels, nearest(total * (gain / weights)).to(target.dtype.element_ty), mask=pixels < AREA)
    tl.debug_barrier()


@triton.jit
def blur(
    plane: tl.tensor, spare: tl.tensor, sigma: tl.tensor, H: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Blur a plane in place: down into the int16 plane `spare`, then across and back."""
    _blur_pass(plane, spare, sigma, 1.0 * FINE_STEPS, H * W, W, H, BLOCK)
    _blur_pass(spare, plane, sigma, 1.0 / FINE_STEPS, H * W, 1, W, BLOCK)
