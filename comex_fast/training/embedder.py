"""The half of a feed that runs inside the step: from crops to features."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from comex_fast.config import Augmentation
from comex_fast.data.batching.colour import Colour
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.resnet import ResNet18
from comex_fast.ops import EncoderOps


class Embedder(nn.Module):
    def __init__(self, encoder: Encoder, recipes: list[Augmentation]) -> None:
        super().__init__()
        self.encoder = encoder
        self.stages = nn.ModuleList(Colour(recipe, encoder.preprocessing) for recipe in recipes)
        self.use(EncoderOps.on("auto"))

    def use(self, ops: EncoderOps) -> Self:
        for module in self.modules():
            if isinstance(module, Colour):
                module.op = ops.colour_views
            elif isinstance(module, ResNet18):
                module.ops = ops
        return self

    def forward(self, *inputs: Tensor) -> Tensor:
        """Each group's crops [V, n, 3, S, S], then each group's colours -> [all views, n, D]

        All views of one size pass through the encoder together.
        """
        count = len(self.stages)
        features = [
            self.encoder(stage(crops.flatten(0, 1), colours.flatten(0, 1))).unflatten(0, crops.shape[:2])
            for stage, crops, colours in zip(self.stages, inputs[:count], inputs[count:], strict=True)
        ]
        return torch.cat(features)


def view_groups(recipe: Augmentation) -> list[tuple[int, Augmentation]]:
    """The number of views and their recipe: for the large crops, and then for any small ones."""
    if not recipe.small_crops:
        return [(recipe.views, recipe)]
    names = "jitter_prob", "grey_prob", "blur_prob", "solarise_prob", "equalise_prob"
    probabilities: dict = dict(zip(names, recipe.small_probs, strict=True))
    return [(recipe.views, recipe), (recipe.small_crops, replace(recipe, pad_prob=0.0, **probabilities))]
