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
def _rounded(tile: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:  # It would cut the low bits off.
        bits = tile.to(tl.float32).to(tl.int32, bitcast=True)
        tile = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return tile.to(tl.bfloat16)


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """Two bfloat16 tiles, high and low, whose sum has 16 of the tile's bits."""
    high = _rounded(tile.to(tl.float32))
    return high, _rounded(tile.to(tl.float32) - high.to(tl.float32))


@triton.constexpr_function
def multiplies_halves() -> bool:
    """Whether a product is three products of `halves`. Tensor cores have bfloat16 from sm_80 on.

    Those keep 16 bits, at twice TF32's rate. One would not do even for half-precision inputs, because the gradients
    subtract nearly equal terms.
    """
    return triton.knobs.runtime.interpret or tl.target_info.cuda_capability_geq(8)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:  # Its bfloat16 arithmetic is wrong.
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def dot_halves(left: tl.tuple, right: tl.tuple, total: tl.tensor) -> tl.tensor:
    """`total + left @ right` in float32, for tiles that are in `halves`."""
    if multiplies_halves():
        total = _product(left[0], right[0], _product(left[0], right[1], _product(left[1], right[0], total)))
    else:
        whole = left[0].to(tl.float32) + left[1].to(tl.float32)
        total = _product(whole, right[0].to(tl.float32) + right[1].to(tl.float32), total)
    return total


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right` in float32. A bfloat16 tile has no low half."""
    if multiplies_halves():
        left_high, left_low = halves(left)
        right_high, right_low = halves(right)
        if left.dtype != tl.bfloat16:
            total = _product(left_low, right_high, total)
        if right.dtype != tl.bfloat16:
            total = _product(left_high, right_low, total)
        total = _product(left_high, right_high, total)
    else:
        total = _product(left.to(tl.float32), right.to(tl.float32), total)
    return total


@triton.jit
def as_shift(peak: tl.tensor) -> tl.tensor:
    """A maximum that is safe to subtract. It is 0 where everything is masked."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def extend_log_sum(peak: tl.tensor, total: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """Add a tile to its rows' running log-sum-exp, which is `peak + log(total)`. Start from -inf and 0."""
    new_peak = tl.maximum(peak, tl.max(tile, 1))
    shift = as_shift(new_peak)
    return new_peak, total * tl.exp(peak - shift) + tl.sum(tl.exp(tile - shift[:, None]), 1)
