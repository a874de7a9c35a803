"""What the counting mode needs in place of cuDNN, cuSOLVER and of values: ops that return memory of the right shape."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_overrides = torch.library.Library("aten", "IMPL")


def install() -> None:
    with warnings.catch_warnings(action="ignore"):  # Of replacing a kernel.
        _overrides.impl("convolution", _convolution, "CUDA")
        _overrides.impl("convolution_backward", _convolution_backward, "CUDA")
        _overrides.impl("cudnn_batch_norm", _batch_norm, "CUDA")
        _overrides.impl("cudnn_batch_norm_backward", _batch_norm_backward, "CUDA")
        _overrides.impl("_linalg_eigh", _eigh, "CUDA")
    # It compares numbers that only a kernel would have written.
    torch.nn.parallel.distributed._verify_param_shape_across_processes = lambda *_: None


def _written(like: Tensor, shape: Sequence[int]) -> Tensor:
    """A result in the layout that cuDNN would choose, at the cost of one launch."""
    is_last = len(shape) == 4 and like.is_contiguous(memory_format=torch.channels_last)
    layout = torch.channels_last if is_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout).fill_(1)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    shapes = (torch.empty(tensor.shape, device="meta") for tensor in (x, weight))
    return _written(x, aten.convolution(*shapes, None, *options).shape)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    shapes, wanted = (x.shape, weight.shape, weight.shape[:1]), options[-1]
    return tuple(_written(x, shape) if is_wanted else None for shape, is_wanted in zip(shapes, wanted, strict=True))


def _eigh(matrix: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Torch waits for cuSOLVER's verdict."""
    torch.cuda.current_stream().synchronize()
    return _written(matrix, matrix.shape[:-1]), _written(matrix, matrix.shape)


def _batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *aten.native_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


def _batch_norm_backward(x: Tensor, grad: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *tensors, epsilon, _ = rest
    return aten.native_batch_norm_backward(grad, x, *tensors, True, epsilon, [True] * 3)
