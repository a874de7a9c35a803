"""The encoders that train from scratch."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from torch import nn

from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.patch_whitening import PatchWhitening
from comex_fast.encoders.poolnet import Layer, PoolNet
from comex_fast.encoders.resnet import ResNet18
from comex_fast.settings.groups import Architecture, Preprocessing


def resnet18(preprocessing: Preprocessing) -> Encoder:
    """The paper's encoder."""
    return Encoder(ResNet18(preprocessing.is_small), 512, preprocessing)


def deepnet(preprocessing: Preprocessing, width: int = Architecture.width) -> Encoder:
    """The fast recipe's encoder. Its patches grow with the image, so that its first maps are about 32 cells wide."""
    stride = max(1, round(preprocessing.image_size / 32))
    layers = [Layer(width, pools=True), Layer(width)]
    for channels in 2 * width, 4 * width:
        layers += [Layer(channels, pools=True), Layer(channels), Layer(channels, has_shortcut=True)]
    return Encoder(PoolNet(PatchWhitening(32 * stride, stride), layers), 4 * width, preprocessing)


def poolnet(preprocessing: Preprocessing) -> Encoder:
    """The encoder that the fast recipe's runs of release 0.2 hold."""
    layers = Layer(128, pools=True), Layer(256), Layer(256, pools=True), Layer(384), Layer(384)
    return Encoder(PoolNet(PatchWhitening(64), layers), 384, preprocessing)


def smallnet(preprocessing: Preprocessing) -> Encoder:
    """Six convolutions for a CPU."""
    return _strided((64, 64, 128, 128, 256, 256), preprocessing)


def slimnet(preprocessing: Preprocessing) -> Encoder:
    """`smallnet` with a third of the arithmetic, which the small fast runs of releases 0.1 and 0.2 hold."""
    return _strided((32, 32, 64, 64, 128, 256), preprocessing)


def _whitened(build: Callable[[Preprocessing], Encoder], preprocessing: Preprocessing) -> Encoder:
    """`smallnet` or `slimnet` with its first layer replaced, as the small fast runs of releases 0.1 and 0.2 hold."""
    encoder = build(preprocessing)
    first = next(layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d))
    encoder.network.set_submodule("0", PatchWhitening(first.out_channels))
    return encoder


def convnet(preprocessing: Preprocessing) -> Encoder:
    """Two convolutions, flattened: for tiny centred images, where a stroke's position tells the classes apart."""
    network = nn.Sequential(_convolution(3, 32, stride=1), _convolution(32, 32, stride=2), nn.Flatten())
    return Encoder(network, 32 * ((preprocessing.image_size + 1) // 2) ** 2, preprocessing)


def _strided(widths: tuple[int, ...], preprocessing: Preprocessing) -> Encoder:
    """Strides at once and never max-pools, as full-size maps and pooling cost a CPU more than they give."""
    layers = [_convolution(*pair, stride=2 - index % 2) for index, pair in enumerate(pairwise((3, *widths)))]
    # Pooled ReLUs all point one way. Uncentred, their cosines take a short run many epochs to pull apart.
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(widths[-1], affine=False)
    return Encoder(nn.Sequential(*layers, *pooling), widths[-1], preprocessing)


def _convolution(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


FROM_SCRATCH: dict[str, Callable[[Preprocessing], Encoder]] = {
    build.__name__: build for build in (resnet18, deepnet, poolnet, smallnet, slimnet, convnet)
} | {f"whitened-{build.__name__}": partial(_whitened, build) for build in (smallnet, slimnet)}
