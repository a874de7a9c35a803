"""From a step's rows to its features: the loading half runs ahead on the host, the other half inside the step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from comex_fast.bars import chore
from comex_fast.config import Augmentation
from comex_fast.data.colour import Colour, draw_colours, standardise
from comex_fast.data.crops import Crops, evaluation_crops, random_crops
from comex_fast.data.loader import Loader, upload
from comex_fast.data.prefetch import prefetched
from comex_fast.data.sampling import Draw
from comex_fast.encoders.encoder import Encoder
from comex_fast.machine.runtime import Runtime, return_freed_memory
from comex_fast.machine.world import World
from comex_fast.training.embedder import Embedder, view_groups

_EMBEDDING_BATCH = 128
_RETURN_MEMORY_EVERY = 8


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
        """Prepare for these novel rows to be drawn very often."""

    def steadied(self, features: Tensor, rows: np.ndarray) -> Tensor:
        """These rows' `features`, averaged with any further views that come at no cost."""
        return features


class ImageFeed(Feed):
    """Augmented images, for an encoder that trains."""

    def __init__(self, loader: Loader, encoder: Encoder, recipe: Augmentation, runtime: Runtime, world: World) -> None:
        self.loader, self.encoder, self.runtime, self.world = loader, encoder, runtime, world
        self.damaged = loader.damaged
        self.groups = view_groups(recipe)
        self.embedder = Embedder(encoder, [recipe for _, recipe in self.groups])

    def keep(self, rows: np.ndarray) -> None:
        self.loader.keep(rows)

    def batches(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        def load(draw: Draw) -> list[Tensor]:
            crops, colours = self._draw(draw.rows, draw.rng, size_of(draw.epoch), self.groups, self.world.shard)
            views = self.loader.load(draw.rows[self.world.shard], crops)
            return [upload(draw.labels, self.runtime.device), *views, *colours]

        return prefetched(load, draws, self.loader.prefetch, self.runtime.device)

    def features(self, rows: np.ndarray) -> Tensor:
        def load(chunk: np.ndarray) -> list[Tensor]:
            return self.loader.load(chunk, [evaluation_crops(self.loader.sizes[chunk], self.encoder.preprocessing)])

        return self._embed(rows, load, lambda crops: [standardise(crops[0], self.encoder.preprocessing)], 1)[:, 0]

    def augmented_features(self, rows: np.ndarray, views: int) -> Tensor:
        """[n, views, D], from one decode of each picture. The views do not depend on the run's seed."""
        size, recipe = self.encoder.preprocessing.image_size, self.groups[0][1]

        def load(chunk: np.ndarray) -> list[Tensor]:
            rngs = (np.random.default_rng([view, int(positions[chunk[0]])]) for view in range(views))
            draws = [self._draw(chunk, rng, size, [(1, recipe)], slice(None)) for rng in rngs]
            crops = self.loader.load(chunk, [crops for (crops,), _ in draws])
            return [torch.cat(crops), torch.cat([colours for _, (colours,) in draws])]

        positions = np.zeros(len(self.loader.sizes), np.int64)
        positions[rows] = np.arange(len(rows))
        colour = Colour(recipe, self.encoder.preprocessing)
        return self._embed(rows, load, lambda crops, colours: map(colour, crops, colours), views)

    def _draw(
        self,
        rows: np.ndarray,
        rng: np.random.Generator,
        size: int,
        groups: list[tuple[int, Augmentation]],
        shard: slice,
    ) -> tuple[list[Crops], list[Tensor]]:
        """Each group's crops and colours. All rows are drawn, so the ranks' number changes no draw."""
        crops, colours = [], []
        for index, (views, recipe) in enumerate(groups):
            side, area = (recipe.small_size, recipe.small_area) if index else (size, (recipe.min_area, 1.0))
            crops.append(random_crops(rng, self.loader.sizes[rows], views, side, recipe, area).take(shard))
            colours.append(upload(draw_colours(rng, views, len(rows), recipe)[:, shard], self.runtime.device))
        return crops, colours

    @torch.no_grad()
    def _embed(
        self,
        rows: np.ndarray,
        load: Callable[[np.ndarray], list[Tensor]],
        prepare: Callable[..., Iterable[Tensor]],
        views: int,
    ) -> Tensor:
        """[n, views, D]. Ranks take whole chunks in turn. None is padded, so each image counts once."""
        self.world.share_buffers(self.encoder.eval())
        chunks = [rows[start : start + _EMBEDDING_BATCH] for start in range(0, len(rows), _EMBEDDING_BATCH)]
        mine = chunks[self.world.shard]
        loaded = prefetched(load, mine, self.loader.prefetch, self.runtime.device)
        batches = chore(loaded, "features", len(mine), unit="batch", disable=not self.world.is_first)
        # One block, made first. A small tensor kept from each batch would pin the heap around it.
        features = torch.empty(sum(map(len, mine)), views, self.encoder.dim)
        with self.runtime.autocast():
            for index, batch in enumerate(batches):
                part = features[index * _EMBEDDING_BATCH :][:_EMBEDDING_BATCH]
                for view, images in enumerate(prepare(*batch)):
                    part[:, view] = self.encoder(images)
                if (index + 1) % _RETURN_MEMORY_EVERY == 0 and self.runtime.device.type == "cpu":
                    return_freed_memory()
        blocks, damaged = zip(*self.world.gather((features, set(self.damaged))), strict=True)
        self.damaged.update(*damaged)
        by_rank = [block.split(_EMBEDDING_BATCH) for block in blocks]
        in_order = [by_rank[index % self.world.size][index // self.world.size] for index in range(len(chunks))]
        return torch.cat([torch.empty(0, views, self.encoder.dim), *in_order])
