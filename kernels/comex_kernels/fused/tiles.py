"""Device functions that the kernels share. Indices are int64, so no offset overflows."""

import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def span(start: int, SIZE: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, SIZE).to(tl.int64)


@triton.jit
def split(program: int, inner_count: int) -> tl.tuple:
    """A program's outer and inner position in a flattened grid."""
    position = tl.cast(program, tl.int64)
    return position // inner_count, position % inner_count


@triton.jit
def place(program: int, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr) -> tl.tuple:
    """The rows and columns of a program's tile, where programs cover one matrix row by row."""
    row, col = split(program, tl.cdiv(WIDTH, BLOCK_COLS))
    return span(row * BLOCK_ROWS, BLOCK_ROWS), span(col * BLOCK_COLS, BLOCK_COLS)


@triton.jit
def load(
    stack: tl.tensor, strides: tl.tuple, index: int, rows: tl.tensor, cols: tl.tensor, height: int, width: int
) -> tl.tensor:
    """A tile of matrix `index` of a strided [B, height, width] tensor, with zeros beyond its edges."""
    pointers = stack + index * strides[0] + rows[:, None] * strides[1] + cols[None, :] * strides[2]
    return tl.load(pointers, mask=(rows[:, None] < height) & (cols[None, :] < width), other=0.0)


@triton.jit
def load_dense(stack: tl.tensor, index: int, rows: tl.tensor, cols: tl.tensor, height: int, width: int) -> tl.tensor:
    """As `load`, from a contiguous tensor."""
    pointers = stack + (index * height + rows[:, None]) * width + cols[None, :]
    return tl.load(pointers, mask=(rows[:, None] < height) & (cols[None, :] < width), other=0.0)


@triton.jit
def store(
    stack: tl.tensor, index: int, rows: tl.tensor, cols: tl.tensor, height: int, width: int, tile: tl.tensor
) -> None:
    """Write the part of a tile that lies inside matrix `index` of a contiguous [B, height, width] tensor."""
    pointers = stack + (index * height + rows[:, None]) * width + cols[None, :]
    tl.store(pointers, tile, mask=(rows[:, None] < height) & (cols[None, :] < width))


@triton.jit
def load_so_far(
    stack: tl.tensor, index: int, rows: tl.tensor, cols: tl.tensor, height: int, width: int, is_begun: tl.tensor
) -> tl.tensor:
    """What this program has stored in a tile so far, or zeros before it has begun."""
    pointers = stack + (index * height + rows[:, None]) * width + cols[None, :]
    return tl.load(pointers, mask=(rows[:, None] < height) & (cols[None, :] < width) & is_begun, other=0.0)


@triton.jit
def _bfloat16_dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:  # Its bfloat16 arithmetic is wrong.
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def _remainder(tile: tl.tensor, rounded: tl.tensor) -> tl.tensor:
    return (tile.to(tl.float32) - rounded.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + left @ right` in float32. `launch.dot_precision` explains the precisions."""
    if PRECISION == "bf16x3":
        left_high, right_high = left.to(tl.bfloat16), right.to(tl.bfloat16)
        if left.dtype != tl.bfloat16:
            total = _bfloat16_dot(_remainder(left, left_high), right_high, total)
        if right.dtype != tl.bfloat16:
            total = _bfloat16_dot(left_high, _remainder(right, right_high), total)
        total = _bfloat16_dot(left_high, right_high, total)
    elif left.dtype == tl.float16 and right.dtype == tl.float16 and PRECISION != "ieee":
        total = tl.dot(left, right, total)
    else:
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision=PRECISION)
    return total


@triton.jit
def as_shift(peak: tl.tensor) -> tl.tensor:
    """A maximum that is safe to subtract. It is 0 where everything is masked."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def extend_log_sum(peak: tl.tensor, total: tl.tensor, tile: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Add a tile to a running log-sum-exp, which is `peak + log(total)`. Start from -inf and 0."""
    new_peak = tl.maximum(peak, tl.max(tile, AXIS))
    shift = as_shift(new_peak)
    return new_peak, total * tl.exp(peak - shift) + tl.sum(tl.exp(tile - tl.expand_dims(shift, AXIS)), AXIS)
