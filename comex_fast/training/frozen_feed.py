"""The feed of a frozen encoder, whose steps take stored features in place of images."""

from collections.abc import Callable, Generator, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from comex_fast.data.batching.sampling import Draw
from comex_fast.data.task import Task
from comex_fast.features.encoding import PLAIN
from comex_fast.features.sources import StoredFeatures
from comex_fast.machine.transfer import upload
from comex_fast.settings.groups import LARGE_VIEWS
from comex_fast.training.feeds import Feed


class FrozenFeed(Feed):
    def __init__(self, source: StoredFeatures, task: Task, augmented_views: int, whitening: nn.Module) -> None:
        self.embedder, self.damaged = whitening, source.damaged
        self.shard, self.augmented_views = source.machine.world.shard, augmented_views

        trained = np.concatenate([task.base, task.novel])
        others = np.setdiff1d(np.arange(len(task.images)), trained)
        # The plain view comes last, and pairs with the augmented one where there is only one.
        everything = torch.zeros(augmented_views + 1, len(task.images), source.encoder.dim)
        everything[:, trained] = source.views(trained, [*range(1, augmented_views + 1), PLAIN]).transpose(0, 1)
        everything[-1, others] = source.features(others)
        self.plain = everything[-1]
        self.views = everything[: max(augmented_views, LARGE_VIEWS)].to(source.machine.runtime.device)
        """[views, all images, D]: those that a step chooses from."""

    def features(self, rows: np.ndarray) -> Tensor:
        return self.plain[rows]

    def steadied(self, features: Tensor, rows: np.ndarray) -> Tensor:
        total = normalize(features, dim=-1)
        for view in self.views[: self.augmented_views]:
            total += normalize(view[upload(rows, view.device)], dim=-1).cpu()
        return total

    def batches(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        device = self.views.device
        for draw in draws:
            views = draw.rng.random((len(self.views), len(draw.rows))).argsort(0)[:LARGE_VIEWS]
            features = self.views[upload(views[:, self.shard], device), upload(draw.rows[self.shard], device)]
            yield [*(upload(own, device) for own in draw.facts()), features]
