"""From a step's rows to its features: the loading half runs ahead on the host, the other half inside the step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn

from comex_fast.data.batching.colour import draw_colours
from comex_fast.data.batching.crops import Crops, random_crops
from comex_fast.data.batching.loader import Loader
from comex_fast.data.batching.prefetch import prefetched
from comex_fast.data.batching.resident import geometry
from comex_fast.data.batching.sampling import Draw
from comex_fast.data.task import Task
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.ops import Backends, EncoderOps
from comex_fast.features.sources import LiveFeatures
from comex_fast.machine.process import Machine
from comex_fast.machine.transfer import upload
from comex_fast.training.embedder import Embedder, view_groups
from comex_fast.training.phases import Phase

# Resident images are drawn for an epoch at once, or for this many rows of a long one.
_DRAWN_AT_ONCE = 100_000


class Feed(ABC):
    embedder: nn.Module
    """A batch's inputs -> this rank's features [V, n, D]."""
    damaged: set[int]
    """Rows that turned out unreadable while loading."""
    live: LiveFeatures | None = None
    """Where its features come from, if they take a pass through the encoder."""

    @abstractmethod
    def batches(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        """For each draw, its `facts` and then the embedder's inputs. `size_of` gives an epoch's image size."""

    @abstractmethod
    def features(self, rows: np.ndarray) -> Tensor:
        """float32 [n, D] of the unaugmented images, on the CPU of every rank."""

    def on_device(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """As `features`."""
        return self.features(rows).to(device) if self.live is None else self.live.on_device(rows).float()

    def keep(self, rows: np.ndarray) -> None:  # noqa: B027
        """Prepare for these novel rows to be drawn very often."""

    def prepare(self, phase: Phase, backends: Backends) -> None:  # noqa: B027
        """Give batches for this phase from now on, with an `embedder` that fits them."""

    def trainable(self, task: Task) -> Task:
        """The part of the task that it can give batches of."""
        return task

    def steadied(self, features: Tensor, rows: np.ndarray) -> Tensor:
        """These rows' `features`, averaged with any further views that come at no cost."""
        return features


class ImageFeed(Feed):
    """Augmented images, for an encoder that trains."""

    live: LiveFeatures

    def __init__(self, loader: Loader, encoder: Encoder, machine: Machine) -> None:
        self.loader, self.device, self.shard = loader, machine.runtime.device, machine.world.shard
        self.live, self.damaged = LiveFeatures(encoder, loader, machine), loader.damaged

    def prepare(self, phase: Phase, backends: Backends) -> None:
        self.groups = view_groups(phase.augmentation)
        recipes = [recipe for _, recipe in self.groups]
        self.embedder = Embedder(self.live.encoder, recipes, self.loader.resident()).use(EncoderOps.of(backends.bound))

    def keep(self, rows: np.ndarray) -> None:
        self.loader.keep(rows)

    def features(self, rows: np.ndarray) -> Tensor:
        return self.live.features(rows)

    def batches(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        def load(draw: Draw) -> list[Tensor]:
            order = np.concatenate([start + self.loader.arrange(rows, start) for start, rows in draw.sets])
            crops, colours = self._draw_views(draw, size_of(draw.epoch), order[self.shard])
            facts, colours_there = ([upload(own, self.device) for own in part] for part in (draw.facts(order), colours))
            return [*facts, *self.loader.load(draw.rows[order[self.shard]], crops), *colours_there]

        if self.loader.resident() is None:
            return prefetched(load, draws, self.loader.prefetch, self.device)
        return self._numbers(draws, size_of)

    def _numbers(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        """The step samples, crops and colours resident images itself, from numbers that are uploaded for many steps."""

        def numbers_of(draw: Draw) -> list[np.ndarray]:
            crops, colours = self._draw_views(draw, size_of(draw.epoch), self.shard)
            return [*draw.facts(), draw.rows[self.shard], *(part for own in crops for part in geometry(own)), *colours]

        for _, steps in groupby(
            enumerate(draws), lambda own: (own[1].epoch, own[0] * len(own[1].rows) // _DRAWN_AT_ONCE)
        ):
            columns = zip(*(numbers_of(draw) for _, draw in steps), strict=True)
            yield from map(list, zip(*(upload(np.stack(column), self.device) for column in columns), strict=True))

    def _draw_views(self, draw: Draw, size: int, own: np.ndarray | slice) -> tuple[list[Crops], list[np.ndarray]]:
        """Each group's crops and colours for this rank's `own` rows. All are drawn, so the ranks change no draw."""
        crops, colours, sizes = [], [], self.loader.sizes[draw.rows]
        for index, (views, recipe) in enumerate(self.groups):
            side, area = (recipe.small_size, recipe.small_area) if index else (size, (recipe.min_area, 1.0))
            crops.append(random_crops(draw.rng, sizes, views, side, recipe, area).take(own))
            colours.append(draw_colours(draw.rng, views, len(sizes), recipe)[:, own])
        return crops, colours
