"""The loader for DALI and nvJPEG. On CUDA, pictures are decoded, kept and cropped without visiting the host.

Fresh and kept pictures share one decoder and one resampler, so neither leaves a mark of an image's set.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from comex_fast.data.batching.crops import Crops, pixel_boxes
from comex_fast.data.batching.loader import DecodingLoader
from comex_fast.data.batching.prefetch import hold_until_read, prefetched
from comex_fast.data.batching.torch_loader import cut_views
from comex_fast.data.decoding.decoders import Decoder
from comex_fast.data.decoding.file_reader import FileReader
from comex_fast.data.decoding.probing import Kind, complete_format
from comex_fast.data.decoding.repair import JPEG_START, PNG_START
from comex_fast.data.loading_lock import waiting
from comex_fast.io.progress_bars import with_progress
from comex_fast.machine.transfer import upload
from comex_kernels import Backend, resized_crops

logger = logging.getLogger(__name__)
# About two batches of ImageNet, or ten photos from a phone.
_PIXELS_AT_ONCE = 128_000_000
_KEPT_AT_ONCE = 256
_FIRST_BYTES = {"JPEG": JPEG_START[0], "PNG": PNG_START[0]}


class BatchLoader(DecodingLoader[Tensor]):
    def __init__(self, *args: Any, decoder: Decoder, backend: Backend) -> None:
        super().__init__(*args)
        self.decoder, self.backend = decoder, backend
        self.is_for_decoder = self.images.kinds == Kind.PLAIN
        if self.device.type == "cpu":  # Pillow decodes a large JPEG at a reduced scale, which is faster.
            self.is_for_decoder &= (self.decoded_sizes == self.sizes).all(1)
        self.decoded_sizes[self.is_for_decoder] = self.sizes[self.is_for_decoder]
        self.refused: set[int] = set()
        """Rows whose files the decoder failed on, and that Pillow reads from then on."""
        self.reader = FileReader(self.pool, self.workers)

    def load(self, rows: np.ndarray, groups: Sequence[Crops]) -> list[Tensor]:
        parts = self._parts(rows)
        if len(parts) == 1:
            return self._load_part(rows, groups, may_hold=True)
        loaded = [self._load_part(rows[part], [crops.take(part) for crops in groups], may_hold=False) for part in parts]
        return [_joined(views) for views in zip(*loaded, strict=True)]

    def keep(self, rows: np.ndarray) -> None:
        """They share one block of memory. Torch would round up a block for each picture, by a quarter in all."""
        rows, self.kept = self.fitting(rows), {}
        widths, heights = self.decoded_sizes[rows].T.tolist()
        lengths = [3 * width * height for width, height in zip(widths, heights, strict=True)]
        block = torch.empty(sum(lengths), dtype=torch.uint8, device=self.device)
        self._finish()  # The loading streams fill it, and this one may still be using that memory.
        slots = {
            row: memory.view(height, width, 3).permute(2, 0, 1)
            for row, memory, width, height in zip(rows.tolist(), block.split(lengths), widths, heights, strict=False)
        }

        def fill(chunk: np.ndarray) -> list[Tensor]:
            for part in self._parts(chunk):
                pictures = self._pictures(chunk[part])
                for row, picture in zip(chunk[part].tolist(), pictures, strict=True):
                    if picture.shape == slots[row].shape:  # Else its file has changed since it was indexed.
                        self.kept[row] = slots[row].copy_(picture)
                self._finish()
            return []

        chunks = [rows[start : start + _KEPT_AT_ONCE] for start in range(0, len(rows), _KEPT_AT_ONCE)]
        for _ in with_progress(
            prefetched(fill, chunks, self.prefetch, self.device), "decoding", len(chunks), unit="batch"
        ):
            pass

    def _parts(self, rows: np.ndarray) -> list[np.ndarray]:
        """Runs of positions in `rows` whose pictures are few enough to hold at once."""
        pixels = self.decoded_sizes[rows].astype(np.int64).prod(1)
        part_numbers = (np.cumsum(pixels) - pixels) // _PIXELS_AT_ONCE
        return np.split(np.arange(len(rows)), np.flatnonzero(np.diff(part_numbers)) + 1)

    def _load_part(self, rows: np.ndarray, groups: Sequence[Crops], may_hold: bool) -> list[Tensor]:
        """With `may_hold`, the thread goes on to its next batch while the device still crops these pictures."""
        pictures = self._pictures(rows)
        if self.device.type == "cpu":
            arrays = [picture.permute(1, 2, 0).numpy() for picture in pictures]
            return cut_views(arrays.__getitem__, groups, self.interpolation, self.pool, self.device)
        is_held = may_hold and hold_until_read(pictures)
        sizes = np.array([(picture.shape[2], picture.shape[1]) for picture in pictures])
        views = [
            resized_crops(
                pictures, pixel_boxes(crops.boxes, sizes), crops.size, self.interpolation, backend=self.backend
            )
            for crops in groups
        ]
        if not is_held:
            self._finish()
        return views

    def _finish(self) -> None:
        """Wait for this thread's stream. A decoder may reuse its pictures' memory as soon as they are dropped."""
        if self.device.type == "cuda":
            with waiting():
                torch.cuda.current_stream(self.device).synchronize()

    def _pictures(self, rows: np.ndarray) -> list[Tensor]:
        """Each row as uint8 [3, H, W] on the device: kept, from the decoder, or else from Pillow."""
        wanted = rows.tolist()
        pictures = {row: self.kept[row] for row in wanted if row in self.kept}
        plain = rows[self.is_for_decoder[rows]].tolist()
        files = self._read_files([row for row in plain if row not in pictures and row not in self.refused])
        for row, picture in zip(files, self.decoder.decode_each(list(files.values())), strict=True):
            if picture is None:
                self.refused.add(row)
                logger.warning("%s cannot read %s, so Pillow tries", self.decoder.name, self.images.paths[row])
            else:
                pictures[row] = picture
        if others := [row for row in wanted if row not in pictures]:
            with waiting():
                decoded = list(self.pool.map(self.read, others))
            for row, pixels in zip(others, decoded, strict=True):
                pictures[row] = upload(pixels, self.device).permute(2, 0, 1)  # From this thread, so on its stream.
        return [pictures[row] for row in wanted]

    def _read_files(self, rows: list[int]) -> dict[int, np.ndarray]:
        """The bytes of those files that are there, whole, and in one of the decoder's formats. Pillow gets the rest."""
        if pack := self.images.pack:  # Its pictures were found whole as they were packed.
            contents = zip(rows, pack.contents(self.images.pack_rows[rows]), strict=True)
            starts = [_FIRST_BYTES[name] for name in self.decoder.formats]
            return {row: content for row, content in contents if content[0] in starts}
        read = self.reader.read([self.images.paths[row] for row in rows])
        return {
            row: content
            for row, content in zip(rows, read, strict=True)
            if content is not None and complete_format(content) in self.decoder.formats
        }


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """[V, n, 3, S, S] each -> [V, N, 3, S, S], still channels last"""
    return torch.cat([part.movedim(2, -1) for part in parts], 1).movedim(-1, 2)
