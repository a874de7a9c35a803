"""The loader for a pack of raw pixels. They stay on the cards as far as they fit, and else come from the file."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from comex_fast.data.batching.crops import Crops, pixel_boxes
from comex_fast.data.batching.loader import Loader
from comex_fast.data.batching.resident import warp_each
from comex_fast.data.batching.torch_loader import cut_views
from comex_fast.data.images import Images
from comex_fast.data.loading_lock import waiting
from comex_fast.io.progress_bars import with_progress
from comex_fast.machine.process import Machine
from comex_fast.machine.transfer import upload
from comex_fast.settings.groups import Preprocessing
from comex_kernels import Backend, resized_crops

logger = logging.getLogger(__name__)
_BYTES_AT_ONCE = 1 << 26


class PixelLoader(Loader):
    def __init__(
        self,
        images: Images,
        preprocessing: Preprocessing,
        machine: Machine,
        prefetch: int,
        budget: float,
        backend: Backend,
    ) -> None:
        """Each rank keeps every `world.size`-th picture on its card, up to `budget` bytes."""
        assert images.pack and images.pack.pixels is not None
        self.images, self.sizes, self.damaged = images, images.sizes, set()
        self.pack, self.mapped = images.pack, images.pack.pixels
        self.preprocessing, self.backend = preprocessing, backend
        self.device, self.world = machine.runtime.device, machine.world
        self.pool = ThreadPoolExecutor(machine.runtime.workers)
        on_card = self.device.type == "cuda"
        own = np.arange(len(images))[self.world.shard] if on_card else np.zeros(0, np.int64)
        kept = own[: int(budget // self.mapped[0].nbytes)]
        if len(kept) < len(own):
            logger.info("Keeping %d of %d pictures on the card; --cache-gb sets the room", len(kept), len(own))
        self.slots = np.full(len(images), -1)
        self.slots[kept] = np.arange(len(kept))
        self.kept = torch.empty(len(kept), *self.mapped.shape[1:], dtype=torch.uint8, device=self.device)
        self.prefetch = 0 if preprocessing.is_small and (len(kept) == len(images) or not on_card) else prefetch
        count = max(1, _BYTES_AT_ONCE // self.mapped[0].nbytes)
        for start in with_progress(range(0, len(kept), count), "uploading", unit="batch"):
            self.kept[start : start + count] = self._from_file(kept[start : start + count])
            torch.cuda.current_stream(self.device).synchronize()  # Else the pinned buffers would pile up.

    def resident(self) -> Tensor | None:
        is_whole = self.preprocessing.is_small and len(self.kept) == len(self.images)
        return self.kept.permute(0, 3, 1, 2) if is_whole else None

    def arrange(self, rows: np.ndarray, start: int) -> np.ndarray:
        """Gives each rank the rows that it keeps, as far as its places go. The few others fill the places left."""
        ranks = self.world.size
        if ranks == 1 or self.device.type != "cuda":
            return np.arange(len(rows))
        order, rank_at = np.full(len(rows), -1), (start + np.arange(len(rows))) % ranks
        for rank in range(ranks):
            places, own = np.flatnonzero(rank_at == rank), np.flatnonzero(rows % ranks == rank)
            order[places[: len(own)]] = own[: len(places)]
        order[order < 0] = np.setdiff1d(np.arange(len(rows)), order)
        return order

    def load(self, rows: np.ndarray, groups: Sequence[Crops]) -> list[Tensor]:
        pictures, interpolation = self._pictures(rows).permute(0, 3, 1, 2), self.preprocessing.interpolation
        if self.preprocessing.is_small:
            return warp_each(pictures, groups)
        if self.device.type == "cpu":
            return cut_views(
                pictures.permute(0, 2, 3, 1).numpy().__getitem__, groups, interpolation, self.pool, self.device
            )
        sizes = self.sizes[rows]
        return [
            resized_crops(pictures, pixel_boxes(crops.boxes, sizes), crops.size, interpolation, backend=self.backend)
            for crops in groups
        ]

    def _pictures(self, rows: np.ndarray) -> Tensor:
        """uint8 [N, S, S, 3] on the device"""
        slots = self.slots[rows]
        missing = np.flatnonzero(slots < 0)
        if len(missing) == len(rows):
            return self._from_file(rows)
        pictures = self.kept[upload(slots.clip(0), self.device)]
        if len(missing):
            pictures.index_copy_(0, upload(missing, self.device), self._from_file(rows[missing]))
        return pictures

    def _from_file(self, rows: np.ndarray) -> Tensor:
        places = self.images.pack_rows[rows]
        buffer = torch.empty(
            len(rows), *self.mapped.shape[1:], dtype=torch.uint8, pin_memory=self.device.type == "cuda"
        )
        with waiting():
            self.pack.check(places)
            np.take(self.mapped, places, 0, buffer.numpy(), mode="clip")  # The default mode copies twice.
        return buffer.to(self.device, non_blocking=True)
