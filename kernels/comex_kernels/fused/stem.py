"""The stem's 7 x 7 convolution of stride 2, rearranged for tensor cores. The convolution itself stays cuDNN's.

Three channels fill no tensor-core tile. With each 2 x 2 cell of pixels moved into the channels, the same sums are a
4 x 4 convolution of stride 1 over 16 channels. The weight is rearranged on the fly, so checkpoints do not change.
"""

from torch import Tensor
from torch.nn.functional import conv2d, pad


def stem_convolution(images: Tensor, weight: Tensor) -> Tensor:
    height, width = images.shape[2:]
    # A zero tap in front makes the filter 8 x 8, and so the padding in front 4. One zero channel makes 4 to a pixel.
    images = pad(images, (4, 2 + width % 2, 4, 2 + height % 2, 0, 1))
    weight = pad(weight, (1, 0, 1, 0, 0, 1))
    return conv2d(_space_to_depth(images), _space_to_depth(weight))


def _space_to_depth(tensor: Tensor) -> Tensor:
    """[N, C, 2H, 2W] -> [N, 4C, H, W], channels last"""
    count, channels, height, width = tensor.shape
    cells = tensor.reshape(count, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 3, 5, 1)
    return cells.flatten(3).permute(0, 3, 1, 2)
