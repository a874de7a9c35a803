"""The encoders that train from scratch."""

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, ResNet

from comex_fast.config import Preprocessing
from comex_fast.limits import RESIDENT_SIZE


class Encoder(nn.Module):
    """Images [N, 3, S, S], prepared as `preprocessing` says -> features [N, dim]."""

    def __init__(self, network: nn.Module, dim: int, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network, self.dim, self.preprocessing = network, dim, preprocessing

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)


def resnet18(preprocessing: Preprocessing) -> Encoder:
    """The paper's encoder. For small images its stem neither strides nor pools."""
    network = _resnet(2, preprocessing.image_size)
    if preprocessing.image_size <= RESIDENT_SIZE:
        network.maxpool = nn.Identity()
    return Encoder(network, 512, preprocessing)


def resnet10(preprocessing: Preprocessing) -> Encoder:
    """One block a stage, and it always pools: about a ninth of ResNet-18's work at 32 px."""
    return Encoder(_resnet(1, preprocessing.image_size), 512, preprocessing)


def convnet(preprocessing: Preprocessing) -> Encoder:
    """Two convolutions, flattened: for tiny centred images, where a stroke's position tells the classes apart."""
    network = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
    )
    return Encoder(network, 32 * ((preprocessing.image_size + 1) // 2) ** 2, preprocessing)


def _resnet(blocks: int, image_size: int) -> ResNet:
    network = ResNet(BasicBlock, [blocks] * 4)
    network.fc = nn.Identity()
    if image_size <= RESIDENT_SIZE:
        network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    return network


FROM_SCRATCH = {"resnet18": resnet18, "resnet10": resnet10, "convnet": convnet}
