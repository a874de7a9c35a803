"""torchvision's ResNet-18, with the same modules and state dict, whose training pass goes through the fused ops."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torchvision.models.resnet import BasicBlock, ResNet

from comex_fast.encoders.ops import EncoderOps
from comex_kernels.layer_ops import is_fusable


class ResNet18(ResNet):
    """Images [N, 3, S, S] -> features [N, 512]. For small images the stem neither strides nor pools."""

    def __init__(self, small_images: bool) -> None:
        super().__init__(BasicBlock, [2, 2, 2, 2])
        self.fc, self.small_images, self.ops = nn.Identity(), small_images, EncoderOps.on("torch")
        if small_images:
            self.conv1, self.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        # Evaluation, synchronised norms and fixed layers each change the first norm, if they change any.
        if not is_fusable(self.bn1):
            return super().forward(images)
        ops = self.ops
        if self.small_images:
            x = shortcut = ops.norm_relu(self.conv1(images), self.bn1)
        else:
            x, shortcut = ops.norm_relu_pool(ops.stem_convolution(images, self.conv1.weight), self.bn1)
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            if block.downsample is not None:
                shortcut = block.downsample(shortcut)
            x = ops.norm_relu(convolve(block.conv1, x), block.bn1)
            x, shortcut = ops.norm_add_relu(convolve(block.conv2, x), shortcut, block.bn2)
        return self.avgpool(x).flatten(1)

    def with_layers(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and side by side the outputs of `layer3`'s blocks, each averaged over its positions.

        `layer4` is shaped so much by the base classes that adding it makes the novel clusters worse.
        """
        x, means = self.layer2(self.layer1(self.maxpool(self.relu(self.bn1(self.conv1(images)))))), []
        for block in self.layer3:
            x = block(x)
            means.append(x.mean((2, 3)))
        return self.avgpool(self.layer4(x)).flatten(1), torch.cat(means, 1)


def convolve(layer: nn.Conv2d, x: Tensor) -> Tensor:
    """`layer(x)` for a padded 3 x 3 convolution.

    A 64 px image ends in 2 x 2 maps, where five of the nine taps meet only padding. On a CPU, one matrix product over
    the other four is several times as fast as oneDNN's convolution.
    """
    if x.device.type != "cpu" or x.shape[2:] != (2, 2) or layer.stride != (1, 1):
        return layer(x)
    taps = layer.weight.permute(0, 2, 3, 1)  # [out, 3, 3, in]
    for_each_pixel = [taps[:, top : top + 2, left : left + 2] for top in (1, 0) for left in (1, 0)]
    pixels = linear(x.permute(0, 2, 3, 1).flatten(1), torch.cat(for_each_pixel).flatten(1))
    return pixels.unflatten(1, (2, 2, -1)).permute(0, 3, 1, 2)
