"""The half of a feed that runs inside the step: from crops to features."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from comex_fast.data.batching.colour import Colour
from comex_fast.data.batching.resident import warp
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.ops import EncoderOps
from comex_fast.settings.groups import Augmentation


class Embedder(nn.Module):
    def __init__(self, encoder: Encoder, recipes: list[Augmentation], resident: Tensor | None = None) -> None:
        super().__init__()
        self.encoder, self.resident = encoder, resident
        self.stages = nn.ModuleList(Colour(recipe, encoder.preprocessing) for recipe in recipes)
        self.use(EncoderOps.on("auto"))

    def use(self, ops: EncoderOps) -> Self:
        self.encoder.use(ops)
        for stage in self.stages:
            stage.op = ops.colour_views  # type: ignore[assignment]
        return self

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's crops [V, n, 3, S, S], then their colours -> features [all views, n, D], and the large views

        In place of the crops of `resident` pictures come their rows, and each group's geometry.
        All views of one size pass through the encoder together.
        """
        groups, colours = inputs[: -len(self.stages)], inputs[-len(self.stages) :]
        if self.resident is not None:
            pictures = self.resident[groups[0]]
            groups = tuple(warp(pictures, *own) for own in zip(groups[1::2], groups[2::2], strict=True))
        images = [
            stage(crops.flatten(0, 1), own.flatten(0, 1))
            for stage, crops, own in zip(self.stages, groups, colours, strict=True)
        ]
        rows = groups[0].shape[1]
        return torch.cat([self.encoder(own).unflatten(0, (-1, rows)) for own in images]), images[0].unflatten(
            0, (-1, rows)
        )


def view_groups(recipe: Augmentation) -> list[tuple[int, Augmentation]]:
    """The number of views and their recipe: for the large crops, and then for any small ones."""
    if not recipe.small_crops:
        return [(recipe.views, recipe)]
    names = "jitter_prob", "grey_prob", "blur_prob", "solarise_prob", "equalise_prob"
    probabilities: dict = dict(zip(names, recipe.small_probs, strict=True))
    return [(recipe.views, recipe), (recipe.small_crops, replace(recipe, pad_prob=0.0, **probabilities))]
