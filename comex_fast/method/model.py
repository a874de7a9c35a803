"""Everything that a run learns."""

import torch
from torch import Tensor, nn

from comex_fast.config import Config
from comex_fast.method.encoders import Encoder
from comex_fast.method.experts import Experts
from comex_fast.method.whitening import Whitening


class Model(nn.Module):
    head_losses: Tensor
    """[H]: each head's mean loss in the last epoch of discovery."""

    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__()
        self.encoder = encoder
        self.whitening = Whitening(encoder.dim) if config.architecture.whiten else nn.Identity()
        """Between the encoder and everything after it."""
        data = config.data
        self.experts = Experts(encoder.dim, data.num_base_classes, data.num_novel_classes, config.architecture)
        self.register_buffer("head_losses", torch.zeros(config.architecture.num_heads))
        classes = data.num_base_classes + data.num_novel_classes
        self.readout = nn.Linear(encoder.dim, classes) if config.prediction.calibrate else None
        """From unit features to all classes. It is fitted after discovery."""

    @property
    def best_head(self) -> int:
        return int(self.head_losses.argmin())

    def pretrained_state(self) -> dict[str, Tensor]:
        """The part of the state dict that pretraining changes."""
        return {name: value for name, value in self.state_dict().items() if name.startswith(PRETRAINED_PARTS)}


PRETRAINED_PARTS = ("encoder.", "experts.base_class")
