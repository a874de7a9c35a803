"""From a step's rows to its features: the loading half runs ahead on the host, the other half inside the step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from comex_fast.bars import chore
from comex_fast.config import Augmentation
from comex_fast.data.colour import Colour, draw_colours, standardise
from comex_fast.data.crops import evaluation_crops, random_crops
from comex_fast.data.loader import Loader, upload
from comex_fast.data.prefetch import prefetched
from comex_fast.data.sampling import Draw
from comex_fast.method.encoders import Encoder
from comex_fast.method.objective import LARGE_VIEWS
from comex_fast.training.runtime import Runtime
from comex_fast.training.world import World

_EMBEDDING_BATCH = 128


class Feed(ABC):
    embedder: nn.Module
    """A batch's inputs -> this rank's features [V, n, D]."""
    damaged: set[int]
    """Rows that turned out unreadable while loading."""

    @abstractmethod
    def batches(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        """For each draw, the labels and then the embedder's inputs. `size_of` gives an epoch's image size."""

    @abstractmethod
    def features(self, rows: np.ndarray) -> Tensor:
        """float32 [n, D] of the unaugmented images, on the CPU of every rank."""

    @abstractmethod
    def keep(self, rows: np.ndarray) -> None:
        """Prepare for these rows to be drawn very often."""


class ImageFeed(Feed):
    """Augmented images, for an encoder that trains."""

    def __init__(self, loader: Loader, encoder: Encoder, recipe: Augmentation, runtime: Runtime, world: World) -> None:
        self.loader, self.encoder, self.runtime, self.world = loader, encoder, runtime, world
        self.damaged = loader.damaged
        self.groups = [(LARGE_VIEWS, recipe)] + [(recipe.small_crops, _small(recipe))] * (recipe.small_crops > 0)
        self.embedder = Embedder(encoder, [recipe for _, recipe in self.groups])

    def keep(self, rows: np.ndarray) -> None:
        self.loader.keep(rows)

    def batches(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        def load(draw: Draw) -> list[Tensor]:
            views = self._views(draw.rows, draw.rng, size_of(draw.epoch), self.groups, self.world.shard)
            return [upload(draw.labels, self.runtime.device), *views]

        return prefetched(load, draws, self.loader.prefetch, self.runtime.device)

    def features(self, rows: np.ndarray) -> Tensor:
        def load(chunk: np.ndarray) -> list[Tensor]:
            return self.loader.load(chunk, [evaluation_crops(self.loader.sizes[chunk], self.encoder.preprocessing)])

        return self._embed(rows, load, lambda crops: standardise(crops[0], self.encoder.preprocessing))

    def augmented_features(self, rows: np.ndarray, view: int) -> Tensor:
        """As `features`, of one augmented view. It depends on `view` and not on the run's seed."""
        size, group = self.encoder.preprocessing.image_size, [(1, self.groups[0][1])]

        def load(chunk: np.ndarray) -> list[Tensor]:
            start = int(positions[chunk[0]])
            return self._views(chunk, np.random.default_rng([view, start]), size, group, slice(None))

        positions = np.zeros(len(self.loader.sizes), np.int64)
        positions[rows] = np.arange(len(rows))
        colour = Colour(self.groups[0][1], self.encoder.preprocessing)
        return self._embed(rows, load, lambda crops, colours: colour(crops[0], colours[0]))

    def _views(
        self,
        rows: np.ndarray,
        rng: np.random.Generator,
        size: int,
        groups: list[tuple[int, Augmentation]],
        shard: slice,
    ) -> list[Tensor]:
        """Each group's crops, then each group's colours. All rows are drawn, so the ranks' number changes no draw."""
        crops, colours = [], []
        for index, (views, recipe) in enumerate(groups):
            side, area = (recipe.small_size, recipe.small_area) if index else (size, (recipe.min_area, 1.0))
            crops.append(random_crops(rng, self.loader.sizes[rows], views, side, recipe, area).take(shard))
            colours.append(upload(draw_colours(rng, views, len(rows), recipe)[:, shard], self.runtime.device))
        return self.loader.load(rows[shard], crops) + colours

    @torch.no_grad()
    def _embed(
        self, rows: np.ndarray, load: Callable[[np.ndarray], list[Tensor]], prepare: Callable[..., Tensor]
    ) -> Tensor:
        """Ranks take whole chunks in turn. None is padded, so each image counts once."""
        self.world.share_buffers(self.encoder.eval())
        chunks = [rows[start : start + _EMBEDDING_BATCH] for start in range(0, len(rows), _EMBEDDING_BATCH)]
        mine = chunks[self.world.shard]
        loaded = prefetched(load, mine, self.loader.prefetch, self.runtime.device)
        batches = chore(loaded, "features", len(mine), unit="batch", disable=not self.world.is_first)
        with self.runtime.autocast():
            features = [self.encoder(prepare(*batch)).float().cpu() for batch in batches]
        by_rank, damaged = zip(*self.world.gather((features, set(self.damaged))), strict=True)
        self.damaged.update(*damaged)
        in_order = [by_rank[index % self.world.size][index // self.world.size] for index in range(len(chunks))]
        return torch.cat([torch.empty(0, self.encoder.dim), *in_order])


class Embedder(nn.Module):
    def __init__(self, encoder: Encoder, recipes: list[Augmentation]) -> None:
        super().__init__()
        self.encoder = encoder
        self.stages = nn.ModuleList(Colour(recipe, encoder.preprocessing) for recipe in recipes)

    def forward(self, *inputs: Tensor) -> Tensor:
        """All views of one size pass through the encoder together."""
        count = len(self.stages)
        features = [
            self.encoder(stage(crops.flatten(0, 1), colours.flatten(0, 1))).unflatten(0, crops.shape[:2])
            for stage, crops, colours in zip(self.stages, inputs[:count], inputs[count:], strict=True)
        ]
        return torch.cat(features)


def _small(recipe: Augmentation) -> Augmentation:
    names = "jitter_prob", "grey_prob", "blur_prob", "solarise_prob", "equalise_prob"
    probabilities: dict = dict(zip(names, recipe.small_probs, strict=True))
    return replace(recipe, pad_prob=0.0, **probabilities)
