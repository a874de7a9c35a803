"""A frozen encoder's features, computed once for a few views of each image and kept on disk."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from comex_fast.config import LARGE_VIEWS, Config
from comex_fast.data.images import Images
from comex_fast.data.loader import upload
from comex_fast.data.sampling import Draw
from comex_fast.data.task import Task
from comex_fast.files import write_cache
from comex_fast.training.feeds import Feed, ImageFeed

# Raise this when decoding, cropping or colouring changes what a view looks like.
_VERSION = 1


class FrozenFeed(Feed):
    def __init__(self, source: ImageFeed, task: Task, config: Config, whitening: nn.Module) -> None:
        self.embedder, self.damaged = whitening, source.damaged
        self.source, self.images, self.config = source, task.images, config
        self.weights = hashlib.sha256()
        for tensor in source.encoder.state_dict().values():
            self.weights.update(tensor.cpu().contiguous().numpy().tobytes())

        self.plain = self._cached(np.arange(len(task.images)), 0)[0]
        self.views = self._cached(np.concatenate([task.base, task.novel]), config.architecture.frozen_views)
        if len(self.views) < LARGE_VIEWS:
            self.views = torch.cat([self.views, self.plain[None]])
            self.plain = self.views[-1]
        self.views = self.views.to(source.runtime.device)

    def keep(self, rows: np.ndarray) -> None:
        """Their features are kept already."""

    def features(self, rows: np.ndarray) -> Tensor:
        return self.plain[rows]

    def steadied(self, features: Tensor, rows: np.ndarray) -> Tensor:
        total = normalize(features, dim=-1)
        for view in self.views[: self.config.architecture.frozen_views]:
            total += normalize(view[upload(rows, view.device)], dim=-1).cpu()
        return total

    def batches(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        device, shard = self.views.device, self.source.world.shard
        for draw in draws:
            views = draw.rng.random((len(self.views), len(draw.rows))).argsort(0)[:LARGE_VIEWS]
            features = self.views[upload(views[:, shard], device), upload(draw.rows[shard], device)]
            yield [upload(draw.labels, device), features]

    def _cached(self, rows: np.ndarray, views: int) -> Tensor:
        """[views, all images, D], filled at `rows`. With 0 views it is the one unaugmented view."""
        # In order of path, so that every split of the same images finds the same file.
        rows = np.array(sorted(rows.tolist(), key=self.images.paths.__getitem__))
        source, world = self.source, self.source.world
        key = self.weights.copy()
        recipe = views and self.config.augmentation
        key.update(repr((_VERSION, source.encoder.preprocessing, source.runtime.precision, views, recipe)).encode())
        key.update(_identity(self.images.take(rows)))
        path = Path(self.config.execution.cache_dir).expanduser() / "features" / f"{key.hexdigest()[:32]}.safetensors"

        stored = None
        with suppress(OSError, safetensors.SafetensorError):  # A damaged file is computed again.
            stored = safetensors.torch.load_file(path)
        if not all(world.gather(stored is not None)) or stored is None:
            features = source.augmented_features(rows, views) if views else source.features(rows)[:, None]
            stored = {"features": features, "damaged": torch.from_numpy(np.isin(rows, list(self.damaged)))}
            if world.is_first:
                write_cache(path, safetensors.torch.save(stored))
        self.damaged.update(rows[stored["damaged"].numpy()].tolist())
        placed = torch.zeros(max(1, views), len(self.images), source.encoder.dim)
        return placed.index_copy_(1, torch.from_numpy(rows), stored["features"].transpose(0, 1))


def _identity(images: Images) -> bytes:
    if images.pixels is not None:
        return images.pixels.tobytes()
    stats = map(os.stat, images.paths)
    return repr(
        [(path, stat.st_size, stat.st_mtime_ns) for path, stat in zip(images.paths, stats, strict=True)]
    ).encode()
