"""Everything that a run learns."""

import torch
from torch import Tensor, nn

from comex_fast.config import Config
from comex_fast.discovery.whitening import Whitening
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.from_scratch import deepnet
from comex_fast.encoders.hub import build_encoder
from comex_fast.errors import InputError
from comex_fast.methods.built_in import method_of

PRETRAINED_PARTS = ("encoder.", "experts.base_class")
HEAD_PARTS = ("experts.", "head_losses")


class Model(nn.Module):
    """What a run needs whose labels come from the survey."""

    anchor: Tensor

    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__()
        self.encoder = encoder
        tunes = config.architecture.token_views and isinstance(self, ModelWithHeads)  # Then its features still change.
        self.whitening = Whitening(encoder.dim) if config.architecture.whiten and not tunes else nn.Identity()
        """Between the encoder and everything after it."""
        self._add_heads(config)
        has_readout = config.prediction.calibrate or not config.has_heads
        self.readout = nn.Linear(encoder.dim, sum(config.data.classes)) if has_readout else None
        """From unit features to all classes. It is fitted last."""
        self.register_buffer("anchor", torch.zeros(0), persistent=False)

    def _add_heads(self, config: Config) -> None:
        """It has none."""

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def best_head(self) -> int:
        """Without heads, the readout counts as the only one."""
        return 0

    def without_heads(self, config: Config) -> "Model":
        """A model for `config`'s classes, which shares the encoder. Any whitening has yet to be fitted."""
        return Model(self.encoder, config).to(self.device)


class ModelWithHeads(Model):
    head_losses: Tensor
    """[H]: each head's mean loss in the last epoch of discovery."""

    def _add_heads(self, config: Config) -> None:
        self.experts = method_of(config).experts_type(self.encoder.dim, *config.data.classes, config.architecture)
        self.register_buffer("head_losses", torch.zeros(config.architecture.num_heads))

    @property
    def best_head(self) -> int:
        return int(self.head_losses.argmin())

    def with_classes(self, config: Config) -> "ModelWithHeads":
        """A model with new experts for `config`'s classes. It shares the encoder and keeps what pretraining learnt."""
        model = ModelWithHeads(self.encoder, config).to(self.device)
        model.whitening, model.experts.base_class = self.whitening, self.experts.base_class
        return model

    def pretrained_state(self) -> dict[str, Tensor]:
        """The part of the state dict that pretraining changes."""
        return {name: value for name, value in self.state_dict().items() if name.startswith(PRETRAINED_PARTS)}


def finished_model(encoder: Encoder, config: Config) -> Model:
    """The model that a finished run holds. It keeps its heads only if they answer."""
    return (ModelWithHeads if config.has_heads else Model)(encoder, config)


def encoder_for(config: Config, module: nn.Module | None = None) -> Encoder:
    name, tuned = config.architecture.encoder, config.architecture.tune_blocks
    if name == "deepnet" and module is None:
        encoder = deepnet(config.preprocessing, config.architecture.width)
    else:
        encoder = build_encoder(name, config.preprocessing, module, config.architecture.encoder_revision)
    if tuned:
        blocks = encoder.blocks()
        if tuned > len(blocks):
            raise InputError(f"--tune-blocks is {tuned}, but {name} has {len(blocks)} blocks")
        encoder.freeze_before(blocks[-tuned])
    return encoder
