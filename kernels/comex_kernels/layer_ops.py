"""The ops of a ResNet in training: what each computes, and the checks that both backends share.

Activations are [N, C, H, W] in float32, float16 or bfloat16, and results have the same type. Any strides work, and
channels last is the layout that needs no copy. `norm` is an `nn.BatchNorm2d` in training mode, whose running
statistics are updated as its own call would update them.

The two ops that end a stage return their result twice, once for the next convolution and once for the next shortcut.
The backward kernel then adds the two gradients as it reads them, which saves a pass over memory.
"""

from types import ModuleType

from torch import Tensor, nn

from comex_kernels.backends import Backend, select


def norm_relu(x: Tensor, norm: nn.BatchNorm2d, *, backend: Backend = "auto") -> Tensor:
    """`relu(norm(x))`."""
    return _select(backend, x, norm).norm_relu(x, norm)


def norm_add_relu(
    x: Tensor, residual: Tensor, norm: nn.BatchNorm2d, *, backend: Backend = "auto"
) -> tuple[Tensor, Tensor]:
    """`relu(norm(x) + residual)`, twice."""
    if (residual.shape, residual.dtype, residual.device) != (x.shape, x.dtype, x.device):
        raise ValueError("residual must have the shape, type and device of x")
    return _select(backend, x, norm).norm_add_relu(x, residual, norm)


def norm_relu_pool(x: Tensor, norm: nn.BatchNorm2d, *, backend: Backend = "auto") -> tuple[Tensor, Tensor]:
    """`max_pool2d(relu(norm(x)), kernel_size=3, stride=2, padding=1)`, twice."""
    return _select(backend, x, norm).norm_relu_pool(x, norm)


def stem_convolution(images: Tensor, weight: Tensor, *, backend: Backend = "auto") -> Tensor:
    """`conv2d(images, weight, stride=2, padding=3)` for images [N, 3, H, W] and a weight [C, 3, 7, 7]."""
    implementation = select(backend, images=images, weight=weight)
    if images.ndim != 4 or images.shape[1] != 3 or weight.shape[1:] != (3, 7, 7):
        shapes = f"{list(images.shape)} and {list(weight.shape)}"
        raise ValueError(f"images must be [N, 3, H, W] and weight [C, 3, 7, 7], not {shapes}")
    return implementation.stem_convolution(images, weight)


def is_fusable(norm: nn.Module) -> bool:
    """Is this a plain batch norm in training mode, with weights and a moving average?"""
    if type(norm) is not nn.BatchNorm2d:
        return False
    return norm.training and norm.affine and norm.track_running_stats and norm.momentum is not None


def _select(backend: Backend, x: Tensor, norm: nn.BatchNorm2d) -> ModuleType:
    if not is_fusable(norm):
        raise ValueError("norm must be an nn.BatchNorm2d in training mode, with weights and a momentum")
    if x.ndim != 4 or x.shape[1] != norm.num_features or x.numel() == norm.num_features:
        raise ValueError(f"x must be [N, {norm.num_features}, H, W] with more than one pixel, not {list(x.shape)}")
    return select(backend, x=x, weight=norm.weight)
