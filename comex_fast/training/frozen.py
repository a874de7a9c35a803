"""A frozen encoder's features, computed once for a few views of each image and kept on disk."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from comex_fast.config import Config
from comex_fast.data.images import Images
from comex_fast.data.loader import upload
from comex_fast.data.sampling import Draw
from comex_fast.data.task import Task
from comex_fast.method.graph import nearest
from comex_fast.method.objective import LARGE_VIEWS
from comex_fast.run_folder import read_tensors, write_tensors
from comex_fast.training.feeds import Feed, ImageFeed


class FrozenFeed(Feed):
    def __init__(self, source: ImageFeed, task: Task, config: Config, whitening: nn.Module) -> None:
        self.embedder, self.damaged = whitening, source.damaged
        self.source, self.images, self.config = source, task.images, config
        self.weights = hashlib.sha256()
        for tensor in source.encoder.state_dict().values():
            self.weights.update(tensor.cpu().contiguous().numpy().tobytes())

        self.plain = self._view(np.arange(len(task.images)), None)
        training = np.concatenate([task.base, task.novel])
        views = [self._view(training, view) for view in range(config.architecture.frozen_views)]
        self.views = torch.stack(views).to(source.runtime.device)
        self.partners = np.arange(len(task.images))[:, None]
        """For each row, the rows that its second view may come from."""

    def keep(self, rows: np.ndarray) -> None:
        """Their features are kept already, so it remains to find their neighbours."""
        if count := self.config.objective.neighbours:
            device = self.views.device
            steadied = self.embedder(self.plain[rows].to(device)) + self.embedder(
                self.views[:, upload(rows, device)]
            ).mean(0)
            found = nearest(steadied, count, self.config.data.num_novel_classes)
            self.partners = np.repeat(self.partners[:, :1], found.shape[1], 1)
            self.partners[rows] = rows[found]

    def features(self, rows: np.ndarray) -> Tensor:
        return self.plain[rows]

    def batches(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        device, shard = self.views.device, self.source.world.shard
        for draw in draws:
            views = draw.rng.random((len(self.views), len(draw.rows))).argsort(0)[:LARGE_VIEWS]
            partners = self.partners[draw.rows, draw.rng.integers(self.partners.shape[1], size=len(draw.rows))]
            rows = np.stack([draw.rows, partners])
            yield [
                upload(draw.labels, device),
                self.views[upload(views[:, shard], device), upload(rows[:, shard], device)],
            ]

    def _view(self, rows: np.ndarray, view: int | None) -> Tensor:
        """[all images, D], filled at `rows`. View None is the unaugmented one."""
        # In order of path, so that every split of the same images finds the same file.
        rows = np.array(sorted(rows.tolist(), key=self.images.paths.__getitem__))
        source, world = self.source, self.source.world
        key = self.weights.copy()
        recipe = view is not None and self.config.augmentation
        key.update(repr((source.encoder.preprocessing, source.runtime.precision, view, recipe)).encode())
        key.update(_identity(self.images.take(rows)))
        path = Path(self.config.execution.cache_dir).expanduser() / "features" / f"{key.hexdigest()[:32]}.safetensors"

        if all(world.gather(path.exists())):
            stored = read_tensors(path)
        else:
            features = source.features(rows) if view is None else source.augmented_features(rows, view)
            stored = {"features": features, "damaged": torch.from_numpy(np.isin(rows, list(self.damaged)))}
            if world.is_first:
                with suppress(OSError):  # Without a writable cache, the next run is only slower.
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_tensors(path, stored)
        self.damaged.update(rows[stored["damaged"].numpy()].tolist())
        return torch.zeros(len(self.images), source.encoder.dim).index_copy_(
            0, torch.from_numpy(rows), stored["features"]
        )


def _identity(images: Images) -> bytes:
    if images.pixels is not None:
        return images.pixels.tobytes()
    stats = map(os.stat, images.paths)
    return repr(
        [(path, stat.st_size, stat.st_mtime_ns) for path, stat in zip(images.paths, stats, strict=True)]
    ).encode()
