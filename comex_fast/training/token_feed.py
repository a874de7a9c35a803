"""The feed that trains an encoder's last block alone, from stored tokens in place of images."""

import hashlib
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from comex_fast.config import Config
from comex_fast.data.batching.sampling import Draw
from comex_fast.data.task import Task
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.last_block import LastBlock
from comex_fast.encoders.ops import Backends
from comex_fast.features.encoding import PLAIN, encode
from comex_fast.features.sources import StoredFeatures, encoder_digest
from comex_fast.features.token_store import TokenStore
from comex_fast.machine.memory import total_memory
from comex_fast.machine.transfer import upload
from comex_fast.settings.groups import LARGE_VIEWS
from comex_fast.training.feeds import Feed
from comex_fast.training.phases import Phase

logger = logging.getLogger(__name__)
_CHUNK = 256


class TokenEmbedder(nn.Module):
    """Rows [V, n] of the `store`, or of the tokens that come with them -> features [V, n, D]"""

    def __init__(self, block: LastBlock, store: Tensor | None) -> None:
        super().__init__()
        self.block, self.store = block, store

    def forward(self, rows: Tensor, tokens: Tensor | None = None) -> Tensor:
        return self.block(self.store if tokens is None else tokens, rows.flatten()).unflatten(0, rows.shape)


class _Tokeniser(nn.Module):
    def __init__(self, network: nn.Module, block: LastBlock) -> None:
        super().__init__()
        self.network, self.block = network, block

    def forward(self, images: Tensor) -> Tensor:
        return self.block.tokens(self.network, images)


class TokenFeed(Feed):
    embedder: TokenEmbedder

    def __init__(self, source: StoredFeatures, task: Task, config: Config) -> None:
        """Above `token_gb`, only a sample has tokens and trains. The other images go through the whole encoder."""
        self.source, self.damaged, (self.runtime, world) = source, source.damaged, source.machine
        encoder, architecture = source.encoder, config.architecture
        self.block, self.shard = LastBlock(encoder, architecture.encoder), world.shard
        self.views = [PLAIN, *range(1, architecture.token_views + 1)]
        self.tokeniser = Encoder(_Tokeniser(encoder.network, self.block), encoder.dim, encoder.preprocessing)
        with torch.no_grad():
            shape = self.tokeniser.eval()(
                torch.zeros(1, 3, *[encoder.preprocessing.image_size] * 2, device=self.device)
            ).shape
        record = np.dtype(("<f4" if self.runtime.precision == "fp32" else "<f2", (len(self.views), *shape[1:])))

        rows = _sample(task, int(architecture.token_gb * 1e9) // record.itemsize, config.schedule.seed)
        with world.first_rank_first():
            records, places = self._mapped(rows, record, config.cache_folder)
        self.damaged.update(rows[~records[places, 0, -1].any(-1)].tolist())
        self.mapped, store = torch.from_numpy(records).flatten(0, 1), None
        if self.device.type == "cpu":
            store = self.mapped
        elif len(rows) * record.itemsize < total_memory(self.device) / 2:
            store, places = self._uploaded(records, places), np.arange(len(rows))
        self.places = np.full(len(task.images), -1)
        self.places[rows] = places
        self.embedder = TokenEmbedder(self.block, store)

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    def trainable(self, task: Task) -> Task:
        base, novel = self.places[task.base] >= 0, self.places[task.novel] >= 0
        return replace(task, base=task.base[base], base_labels=task.base_labels[base], novel=task.novel[novel])

    def prepare(self, phase: Phase, backends: Backends) -> None:
        self.block.last_norms.requires_grad_(not phase.schedule.as_in_gcd)
        self.block.attend = backends.bound("class_attention")

    def steadied(self, features: Tensor, rows: np.ndarray) -> Tensor:
        if (self.places[rows] < 0).any():
            return features
        others = (self.features(rows, view) for view in range(1, len(self.views)))
        return sum((normalize(own, dim=-1) for own in others), normalize(features, dim=-1))

    @torch.no_grad()
    def features(self, rows: np.ndarray, view: int = PLAIN) -> Tensor:
        features, has_tokens = torch.empty(len(rows), self.source.encoder.dim), self.places[rows] >= 0
        self.embedder.eval()
        for chunk in np.array_split(np.flatnonzero(has_tokens), 1 + len(rows) // _CHUNK):
            if len(chunk):
                features[chunk] = self.embedder(*self._inputs(rows[chunk], np.full((1, 1), view)))[0].cpu()
        if not has_tokens.all():
            present = replace(self.source, encoder_digest=encoder_digest(self.source.encoder))
            features[~has_tokens] = present.features(rows[~has_tokens])
        return features

    def batches(self, draws: Iterable[Draw], size_of: Callable[[int], int]) -> Generator[list[Tensor], None, None]:
        for draw in draws:
            views = draw.rng.random((len(self.views), len(draw.rows))).argsort(0)[:LARGE_VIEWS]
            facts = (upload(own, self.device) for own in draw.facts())
            yield [*facts, *self._inputs(draw.rows[self.shard], views[:, self.shard])]

    def _inputs(self, rows: np.ndarray, views: np.ndarray) -> list[Tensor]:
        places = self.places[rows] * len(self.views) + views
        if self.embedder.store is not None:
            return [upload(places, self.device)]
        gathered = self.mapped.numpy()[places.ravel()]
        return [upload(np.arange(places.size).reshape(places.shape), self.device), upload(gathered, self.device)]

    def _mapped(self, rows: np.ndarray, record: np.dtype, cache_dir: Path) -> tuple[np.ndarray, np.ndarray]:
        source = self.source
        key = repr([source.encoder_digest, *map(source.view_digest, self.views)])

        def encoded(missing: np.ndarray) -> Iterator[np.ndarray]:
            """The record of a picture that cannot be read is all zeros."""
            loader = source.open_loader(source.images.take(rows[missing]))
            for batch, tokens in encode(
                self.tokeniser, loader, np.arange(len(missing)), source.machine, self.views, source.recipe
            ):
                loader.check_unchanged(batch)
                tokens.numpy()[np.isin(batch, list(loader.damaged))] = 0
                yield tokens.numpy()

        store = TokenStore(cache_dir, hashlib.sha256(key.encode()).hexdigest()[:32], record)
        return store.mapped(source.images.digests[rows], encoded)

    def _uploaded(self, records: np.ndarray, places: np.ndarray) -> Tensor:
        store = torch.empty(len(places), *records.shape[1:], dtype=self.mapped.dtype, device=self.device)
        for start in range(0, len(places), _CHUNK):
            store[start : start + _CHUNK] = torch.from_numpy(records[places[start : start + _CHUNK]])
        return store.flatten(0, 1)


def _sample(task: Task, most: int, seed: int) -> np.ndarray:
    """All the training rows if they are few enough. Else a random part, with two of the pile and one of each class."""
    rows = np.concatenate([task.base, task.novel])
    if len(rows) <= most:
        return rows
    logger.info("Tuning on %d of the %d images, whose tokens fit --token-gb. All are labelled", most, len(rows))
    rng = np.random.default_rng(seed)
    needed = np.append(task.base[np.unique(task.base_labels, return_index=True)[1]], rng.permutation(task.novel)[:2])
    return np.append(needed, rng.permutation(np.setdiff1d(rows, needed))[: max(0, most - len(needed))])
