"""Where a job gets features: from an encoder that trains, or from the store of a frozen one."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from comex_fast.data.batching.loader import Loader
from comex_fast.data.decoding.probing import digest_of
from comex_fast.data.images import Images
from comex_fast.encoders.encoder import Encoder
from comex_fast.features.encoding import PLAIN, each_batch, encode
from comex_fast.features.store import FeatureStore, Key
from comex_fast.machine.process import Machine
from comex_fast.machine.transfer import upload
from comex_fast.machine.world import World
from comex_fast.settings.groups import Augmentation

logger = logging.getLogger(__name__)
# Raise this when decoding, cropping or colouring changes what a view looks like.
_VERSION = 3
_ANY = np.zeros(1, np.int64)
_PREPROCESSING = "image_size centre_crop interpolation mean std treat_as_large"
_AUGMENTATION = (
    "min_area pad pad_prob rotate flip_prob jitter jitter_prob grey_prob blur_prob solarise_prob equalise_prob noise "
    "small_crops small_size small_area small_probs"
)


class FeatureSource(Protocol):
    damaged: set[int]
    """Rows that turned out unreadable while loading."""

    def features(self, rows: np.ndarray) -> Tensor:
        """float32 [n, D] of the unaugmented images, on the CPU of every rank."""


class LiveFeatures:
    """Computed whenever they are asked for, because the encoder changes."""

    def __init__(self, encoder: Encoder, loader: Loader, machine: Machine) -> None:
        self.encoder, self.loader, self.machine, self.damaged = encoder, loader, machine, loader.damaged
        self.encoded = 0
        """The number of passes through the encoder so far, on all ranks."""
        self._final_places, self._final = np.full(len(loader.images), -1), torch.empty(0)

    def features(self, rows: np.ndarray) -> Tensor:
        return self.on_device(rows).cpu().float()

    def on_device(self, rows: np.ndarray) -> Tensor:
        """[n, D] in the encoder's own type."""
        places, device = self._final_places[rows], self.machine.runtime.device
        if not (is_new := places < 0).any() and len(rows):
            return self._final[upload(places, device)]
        (new,) = self._encode(lambda images: (self.encoder(images),), rows[is_new])
        if is_new.all():
            return new
        places[is_new] = len(self._final) + np.arange(len(new))
        return torch.cat([self._final, new])[upload(places, device)]

    def summarised(self, rows: np.ndarray, is_final: bool = False, mirrors: bool = True) -> tuple[Tensor, Tensor]:
        """The encoder's `summary`, on the device. If the encoder `is_final`, these features serve all later calls."""
        features, summaries = self._encode(lambda images: self.encoder.summary(images, mirrors), rows)
        self.encoded += mirrors * len(rows)
        if is_final:
            self._final_places[rows] = len(self._final) + np.arange(len(rows))
            self._final = torch.cat([self._final, features]) if len(self._final) else features
        return features.float(), summaries

    def _encode(self, work: Callable[[Tensor], tuple[Tensor, ...]], rows: np.ndarray) -> list[Tensor]:
        (runtime, world), blocks, done = self.machine, list[Tensor](), 0
        world.share_buffers(self.encoder)
        own, self.encoded = rows[world.shard], self.encoded + len(rows)
        # Without rows, any one gives the widths.
        for batch, (parts,) in each_batch(work, self.encoder, self.loader, own if len(own) else _ANY, self.machine):
            # One block, made first. A small tensor kept from each batch would pin the heap around it.
            blocks = blocks or [part.new_empty(len(own), part.shape[1]) for part in parts]
            for block, part in zip(blocks, parts, strict=True):
                block[done : done + len(batch)] = part[: len(own)]
            done += len(batch)
        return [_from_all_ranks(block, self.damaged, world).to(runtime.device) for block in blocks]


@dataclass
class StoredFeatures:
    """Read from the store. What it lacks is encoded, and stored batch by batch."""

    encoder: Encoder
    encoder_digest: int
    images: Images
    open_loader: Callable[[Images], Loader]
    store: FeatureStore
    recipe: Augmentation
    machine: Machine
    damaged: set[int] = field(default_factory=set)

    def features(self, rows: np.ndarray) -> Tensor:
        return self.views(rows, [PLAIN])[:, 0]

    def views(self, rows: np.ndarray, views: Sequence[int]) -> Tensor:
        """[n, views, D] on the CPU of every rank. Each rank looks up and encodes its own share of the rows."""
        own_rows = rows[self.machine.world.shard]
        digests, firsts, places = np.unique(self.images.digests[own_rows], return_index=True, return_inverse=True)
        features = np.zeros((len(digests), len(views), self.encoder.dim), np.float32)
        is_missing = np.ones(features.shape[:2], bool)
        for column, view in enumerate(views):
            for digest, feature in self.store.read(self.encoder_digest, self.view_digest(view), digests):
                place = digests.searchsorted(digest)
                features[place, column], is_missing[place, column] = feature, False

        is_damaged = np.zeros(len(digests), bool)
        for wanted in np.unique(is_missing[is_missing.any(1)], axis=0):
            chosen, columns = np.flatnonzero((is_missing == wanted).all(1)), np.flatnonzero(wanted)
            images = self.images.take(own_rows[firsts[chosen]])
            features[np.ix_(chosen, columns)], failed = self._encode(
                images, [views[column] for column in columns.tolist()]
            )
            is_damaged[chosen[failed]] = True
        if (encoded := int(is_missing.any(1).sum())) and self.machine.world.size == 1:
            logger.info("Encoded %d images; %d were in the feature store", encoded, len(digests) - encoded)
        self.damaged.update(own_rows[is_damaged[places]].tolist())
        return _from_all_ranks(torch.from_numpy(features[places]), self.damaged, self.machine.world)

    def _encode(self, images: Images, views: list[int]) -> tuple[np.ndarray, list[int]]:
        """Features [n, views, D], and the positions of the images that could not be read."""
        loader, view_digests = self.open_loader(images), [self.view_digest(view) for view in views]
        features = np.empty((len(images), len(views), self.encoder.dim), np.float32)
        for batch, encoded in encode(self.encoder, loader, np.arange(len(images)), self.machine, views, self.recipe):
            features[batch] = encoded.numpy()
            # A file that was edited since it was indexed must not be stored under its old identity.
            sound = [row for row in batch.tolist() if row not in loader.damaged and not images.has_changed(row)]
            self.store.write(
                (Key(self.encoder_digest, view, int(images.digests[row])), feature)
                for row in sound
                for view, feature in zip(view_digests, features[row], strict=True)
            )
        return features, list(loader.damaged)

    def view_digest(self, view: int) -> int:
        """Stored records are found by this text, so it is spelt out here and does not follow the settings' classes."""
        preprocessing = _spelt("Preprocessing", self.encoder.preprocessing, _PREPROCESSING)
        recipe = None if view == PLAIN else _spelt("Augmentation", self.recipe, _AUGMENTATION)
        cutout = f", {self.recipe.cutout}" if recipe and self.recipe.cutout else ""
        precision = self.machine.runtime.precision
        return digest_of(f"({_VERSION}, {preprocessing}, {precision!r}, {view}, {recipe}{cutout})".encode())


def _spelt(title: str, settings: object, names: str) -> str:
    return f"{title}({', '.join(f'{name}={getattr(settings, name)!r}' for name in names.split())})"


def encoder_digest(encoder: Encoder) -> int:
    """It changes with the encoder's layers and weights, and not with its name or place."""
    digest = hashlib.sha256(repr(encoder.network).encode() + encoder.behaviour)
    for tensor in encoder.state_dict().values():
        if isinstance(tensor, Tensor):
            digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest_of(digest.digest())


def _from_all_ranks(own: Tensor, damaged: set[int], world: World) -> Tensor:
    """Every rank's features in the order of the rows, with none padded. `damaged` gains the other ranks' rows."""
    if world.size == 1:
        return own
    blocks, found_damaged = zip(*world.gather((own.cpu(), set(damaged))), strict=True)
    damaged.update(*found_damaged)
    whole = blocks[0].new_empty(sum(map(len, blocks)), *own.shape[1:])
    for rank, block in enumerate(blocks):
        whole[rank :: world.size] = block
    return whole
