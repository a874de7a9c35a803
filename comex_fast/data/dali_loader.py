"""The DALI loader. On CUDA it decodes and crops on the GPU, and the crops never visit the host.

Plain files go through a graph that reads, decodes once and cuts every view. Pictures that are already decoded,
because they are kept or because only Pillow shows them rightly, go through the same graph less the decoder.
"""

import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from PIL import Image
from torch import Tensor

from comex_fast.data.crops import Crops
from comex_fast.data.loader import DecodingLoader, upload
from comex_fast.data.pictures import Kind

logger = logging.getLogger(__name__)
_INTERPOLATIONS = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}


def define_graph(
    pipeline: Pipeline, sizes: Sequence[int], *, decode: bool, on_gpu: bool, interpolation: str, hw_decoder_load: float
) -> Pipeline:
    """Inputs: `source`, and for each view `start<v>` and `end<v>`. Outputs: each view as uint8 [S, S, 3]."""
    with pipeline:
        if decode:
            encoded = fn.io.file.read(fn.external_source(name="source", dtype=types.UINT8, ndim=1))
            # Fancy upsampling matches Pillow, so that the decoder does not mark an image as base.
            mixed = {
                "device": "mixed",
                "hw_decoder_load": hw_decoder_load,
                "jpeg_fancy_upsampling": True,
                "affine": False,
            }
            pictures = fn.decoders.image(encoded, output_type=types.RGB, **(mixed if on_gpu else {"device": "cpu"}))
        else:
            pictures = fn.external_source(
                name="source", device="gpu" if on_gpu else "cpu", dtype=types.UINT8, layout="HWC", no_copy=not on_gpu
            )
        views = [
            fn.resize(
                pictures,
                size=[size, size],
                roi_start=fn.external_source(name=f"start{view}", dtype=types.FLOAT, ndim=1),
                roi_end=fn.external_source(name=f"end{view}", dtype=types.FLOAT, ndim=1),
                roi_relative=True,
                interp_type=_INTERPOLATIONS[interpolation],
                antialias=True,
            )
            for view, size in enumerate(sizes)
        ]
        pipeline.set_outputs(*views)
    return pipeline


class DaliLoader(DecodingLoader[Tensor | np.ndarray]):
    def __init__(self, *args: Any, hw_decoder_load: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.hw_decoder_load, self.failed_batches = hw_decoder_load, 0
        self.on_gpu = self.device.type == "cuda"
        self.dali_device = self.device if self.on_gpu else torch.device("cpu")
        # Each prefetching thread drives its own pipelines, so a failure belongs to one known batch.
        self.local = threading.local()

    def convert(self, picture: Image.Image) -> Tensor | np.ndarray:
        # Given a torch tensor, even one on the CPU, DALI asks torch for a CUDA stream.
        pixels = np.array(picture)
        return torch.from_numpy(pixels).to(self.device) if self.on_gpu else pixels

    def load(self, rows: np.ndarray, groups: Sequence[Crops]) -> list[Tensor]:
        shapes = [(len(crops.boxes), len(rows), crops.size, crops.size, 3) for crops in groups]
        batches = [torch.empty(shape, dtype=torch.uint8, device=self.dali_device) for shape in shapes]
        is_decoded = [row in self.kept or row in self.damaged for row in rows.tolist()]
        from_file = (self.images.kinds[rows] == Kind.PLAIN) & ~np.array(is_decoded)

        if from_file.any():
            paths = [np.frombuffer(os.fsencode(self.images.paths[row]), np.uint8) for row in rows[from_file]]
            try:
                self._cut(paths, np.flatnonzero(from_file), groups, batches, decode=True)
            except (RuntimeError, ValueError) as error:
                # One bad file ends a pipeline, and the error may not name it. Pillow will.
                logger.warning("DALI could not decode a batch, so Pillow does: %s", str(error).strip().splitlines()[-1])
                self.local.from_files = None, None
                self.failed_batches += 1
                from_file[:] = False
        if not from_file.all():
            pictures = [self.kept.get(row) for row in rows[~from_file].tolist()]
            if any(picture is None for picture in pictures):
                pictures = list(self.pool.map(self.decoded, rows[~from_file].tolist()))
            self._cut(pictures, np.flatnonzero(~from_file), groups, batches, decode=False)
        return [batch.to(self.device).movedim(-1, 2) for batch in batches]

    def _cut(
        self, source: list[Any], positions: np.ndarray, groups: Sequence[Crops], batches: list[Tensor], decode: bool
    ) -> None:
        """Run one pipeline, and write its views into `positions` of the batches."""
        sizes = [crops.size for crops in groups for _ in crops.boxes]
        pipeline = self._pipeline(sizes, batches[0].shape[1], decode)
        pipeline.feed_input("source", source, layout=None if decode else "HWC")
        for view, boxes in enumerate(boxes[positions] for crops in groups for boxes in crops.boxes):
            pipeline.feed_input(f"start{view}", np.ascontiguousarray(boxes[:, [1, 0]]))  # DALI puts y first.
            pipeline.feed_input(f"end{view}", np.ascontiguousarray(boxes[:, [3, 2]]))

        # Without a stream, `run` returns once the outputs are complete. DLPack then shares them without a copy.
        outputs = [torch.from_dlpack(output.as_tensor()) for output in pipeline.run()]
        destinations = [view for batch in batches for view in batch]
        if self.on_gpu:
            index = upload(positions, self.device)
            for destination, output in zip(destinations, outputs, strict=True):
                destination.index_copy_(0, index, output)
            torch.cuda.current_stream(self.device).synchronize()  # DALI may reuse the outputs once they are dropped.
        else:
            # Torch would start a second team of threads, beside the training step's.
            for destination, output in zip(destinations, outputs, strict=True):
                destination.numpy()[positions] = output.numpy()

    def _pipeline(self, sizes: list[int], batch_size: int, decode: bool) -> Pipeline:
        slot = "from_files" if decode else "from_pictures"
        built_for, pipeline = getattr(self.local, slot, (None, None))
        if pipeline is None or built_for != sizes or pipeline.max_batch_size < batch_size:
            threads = max(1, self.workers // self.prefetch)
            pipeline = Pipeline(batch_size, threads, self.device.index if self.on_gpu else None, prefetch_queue_depth=1)
            options: dict[str, Any] = {"interpolation": self.interpolation, "hw_decoder_load": self.hw_decoder_load}
            setattr(self.local, slot, (sizes, pipeline))
            define_graph(pipeline, sizes, decode=decode, on_gpu=self.on_gpu, **options).build()
        return pipeline
