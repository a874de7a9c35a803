"""A ResNet's layers as torchvision computes them. `comex_kernels.layer_ops` documents and checks the arguments."""

from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d


def norm_relu(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    return norm(x).relu_()


def norm_add_relu(x: Tensor, residual: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    out = norm(x).add_(residual).relu_()
    return out, out


def norm_relu_pool(x: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    out = max_pool2d(norm_relu(x, norm), kernel_size=3, stride=2, padding=1)
    return out, out


def stem_convolution(images: Tensor, weight: Tensor) -> Tensor:
    return conv2d(images, weight, stride=2, padding=3)
