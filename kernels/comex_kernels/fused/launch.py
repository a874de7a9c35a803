"""What every launcher shares: block sizes, the precision of products, buffers and the launch itself."""

from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret
_REGISTERS = 65_536


def launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument, whichever device is current.

    Grids have one axis, because CUDA limits the other two to 65,535 programs. Without `maxnreg`, ptxas spills
    registers to fit more programs on a multiprocessor, so by default a thread may have all that one program can.
    """
    options.setdefault("maxnreg", min(255, _REGISTERS // (32 * options.get("num_warps", 4))))
    with torch.cuda.device_of(args[0]):
        kernel[(programs,)](*args, **options)


def cdiv(size: int, step: int) -> int:
    """As `triton.cdiv`, which takes microseconds because kernels can call it too."""
    return -(-size // step)


def block(size: int, most: int, least: int = 16) -> int:
    """The power of two that covers `size`, within bounds. `tl.dot` needs 16 along every axis."""
    return max(least, min(most, 1 << (size - 1).bit_length()))


def two_blocks(size: int, least: int) -> tuple[int, int]:
    """The two powers of two whose sum covers `size` most closely, so that 150 takes 128 + 32 and not 256."""
    left = max(least, block(size, 2**30) // 2)
    return left, block(max(1, size - left), left, least)


def chunk(length: int, step: int, wanted: int) -> int:
    """The least multiple of `step` that cuts `length` into at most `wanted` chunks."""
    wanted = min(wanted, 2) if INTERPRETED else wanted  # The interpreter runs one program after another.
    return step * cdiv(cdiv(length, step), max(1, wanted))


def architecture(tensor: Tensor) -> int:
    """The compute capability of the tensor's GPU, such as 90, or 0 where kernels are interpreted."""
    return 0 if INTERPRETED else _capability(tensor.device)


@cache
def _capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def tile_height(tensor: Tensor) -> int:
    """The rows of a product's tile. sm_90's `wgmma` needs 64. Older instructions keep both operands in registers."""
    return 64 if architecture(tensor) in (0, 90) else 32


def matrices(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """[..., R, C] as [B, R, C], with its strides. It copies only where the leading axes cannot be merged."""
    stack = tensor if tensor.ndim == 3 else tensor.reshape(-1, *tensor.shape[-2:])
    return stack, stack.stride()


def buffer(like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Contiguous, uninitialised memory for a kernel to fill."""
    return like.new_empty(shape, dtype=dtype)


def summed(parts: Tensor, like: Tensor) -> Tensor:
    """The programs' partial sums [B, parts, ...] as one tensor of this shape and type."""
    return (parts if parts.shape[1] == 1 else parts.sum(1)).view(like.shape).to(like.dtype)
