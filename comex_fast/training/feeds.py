"""From a step's rows to its features: the loading half runs ahead on the host, the other half inside the step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable

import numpy as np
from torch import Tensor, nn

from comex_fast.config import Augmentation
from comex_fast.data.batching.colour import draw_colours
from comex_fast.data.batching.crops import Crops, random_crops
from comex_fast.data.batching.loader import Loader, upload
from comex_fast.data.batching.prefetch import prefetched
from comex_fast.data.batching.sampling import Draw
from comex_fast.data.task import Task
from comex_fast.encoders.encoder import Encoder
from comex_fast.features.sources import LiveFeatures
from comex_fast.machine.process import Machine
from comex_fast.training.embedder import Embedder, view_groups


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

    @abstractmethod
    def augment(self, recipe: Augmentation) -> None:
        """Take this recipe for the batches from now on, and an `embedder` that fits it."""

    def trainable(self, task: Task) -> Task:
        """The part of the task that it can give batches of."""
        return task

    def steadied(self, features: Tensor, rows: np.ndarray) -> Tensor:
        """These rows' `features`, averaged with any further views that come at no cost."""
        return features


class ImageFeed(Feed):
    """Augmented images, for an encoder that trains."""

    def __init__(self, loader: Loader, encoder: Encoder, recipe: Augmentation, machine: Machine) -> None:
        self.loader, self.device, self.shard = loader, machine.runtime.device, machine.world.shard
        self.source, self.damaged = LiveFeatures(encoder, loader, machine), loader.damaged
        self.augment(recipe)

    def augment(self, recipe: Augmentation) -> None:
        self.groups = view_groups(recipe)
        self.embedder = Embedder(self.source.encoder, [recipe for _, recipe in self.groups])

    def keep(self, rows: np.ndarray) -> None:
        self.loader.keep(rows)

    def features(self, rows: np.ndarray) -> Tensor:
        return self.source.features(rows)

    def batches(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        def load(draw: Draw) -> list[Tensor]:
            order = np.concatenate([start + self.loader.arrange(rows, start) for start, rows in draw.sets])
            own = order[self.shard]
            crops, colours = self._draw_views(draw, size_of(draw.epoch), own)
            labels = upload(draw.labels_in(order), self.device)
            return [labels, *self.loader.load(draw.rows[own], crops), *colours]

        return prefetched(load, draws, self.loader.prefetch, self.device)

    def _draw_views(self, draw: Draw, size: int, own: np.ndarray) -> tuple[list[Crops], list[Tensor]]:
        """Each group's crops and colours for this rank's `own` rows. All are drawn, so the ranks change no draw."""
        crops, colours, sizes = [], [], self.loader.sizes[draw.rows]
        for index, (views, recipe) in enumerate(self.groups):
            side, area = (recipe.small_size, recipe.small_area) if index else (size, (recipe.min_area, 1.0))
            crops.append(random_crops(draw.rng, sizes, views, side, recipe, area).take(own))
            colours.append(upload(draw_colours(draw.rng, views, len(sizes), recipe)[:, own], self.device))
        return crops, colours
