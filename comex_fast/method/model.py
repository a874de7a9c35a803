"""Everything that a run learns."""

import torch
from torch import Tensor, nn

from comex_fast.config import Config
from comex_fast.discovery.whitening import Whitening
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.from_scratch import with_patch_whitening
from comex_fast.encoders.hub import build_encoder
from comex_fast.errors import InputError
from comex_fast.method.experts import Experts


class Model(nn.Module):
    head_losses: Tensor
    """[H]: each head's mean loss in the last epoch of discovery."""

    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__()
        self.encoder = encoder
        self.whitening = Whitening(encoder.dim) if config.architecture.whiten else nn.Identity()
        """Between the encoder and everything after it."""
        classes = config.data.classes
        self.experts = Experts(encoder.dim, *classes, config.architecture)
        self.register_buffer("head_losses", torch.zeros(config.architecture.num_heads))
        self.readout = nn.Linear(encoder.dim, sum(classes)) if config.prediction.calibrate else None
        """From unit features to all classes. It is fitted after discovery."""

    def with_classes(self, config: Config) -> "Model":
        """A model with new experts for `config`'s classes. It shares the encoder and keeps what pretraining learnt."""
        model = Model(self.encoder, config).to(self.device)
        model.whitening, model.experts.base_class = self.whitening, self.experts.base_class
        return model

    @property
    def device(self) -> torch.device:
        return self.head_losses.device

    @property
    def best_head(self) -> int:
        return int(self.head_losses.argmin())

    def pretrained_state(self) -> dict[str, Tensor]:
        """The part of the state dict that pretraining changes."""
        return {name: value for name, value in self.state_dict().items() if name.startswith(PRETRAINED_PARTS)}


PRETRAINED_PARTS = ("encoder.", "experts.base_class")


def build_model(config: Config, module: nn.Module | None = None) -> Model:
    name, tuned = config.architecture.encoder, config.architecture.tune_blocks
    encoder = build_encoder(name, config.preprocessing, module)
    if config.architecture.whiten_patches:
        encoder = with_patch_whitening(encoder)
    if tuned:
        blocks = encoder.blocks()
        if tuned > len(blocks):
            raise InputError(f"--tune-blocks is {tuned}, but {name} has {len(blocks)} blocks")
        encoder.freeze_before(blocks[-tuned])
    return Model(encoder, config)
