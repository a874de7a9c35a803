"""Decodes batches with DALI: on a GPU with nvJPEG and the card's hardware decoder, else on the CPU."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from torch import Tensor

from comex_fast.data.decoding.decoders import Decoder
from comex_fast.data.loading_lock import waiting

_NO_STREAM = -1  # DLPack's word for an exchange that needs no synchronising.


def define_graph(pipeline: Pipeline, *, on_gpu: bool, hw_decoder_load: float, largest: tuple[int, int]) -> Pipeline:
    """From the input `files` to uint8 pictures [H, W, 3]. `largest` is the greatest width and height to expect."""
    on_the_gpu = {
        "device": "mixed",
        "hw_decoder_load": hw_decoder_load,
        # Without the hints, each picture that is the largest so far makes the hardware decoder allocate again.
        "preallocate_width_hint": largest[0],
        "preallocate_height_hint": largest[1],
        # This matches Pillow, which decodes the unusual files and those given to `predict`.
        "jpeg_fancy_upsampling": True,
        # Several pipelines would pin their threads to the same cores.
        "affine": False,
    }
    with pipeline:
        # Each batch is run to its end before its bytes are dropped, so DALI needs no copy of them.
        files = fn.external_source(name="files", dtype=types.UINT8, ndim=1, no_copy=True)
        placement = on_the_gpu if on_gpu else {"device": "cpu"}
        pipeline.set_outputs(fn.decoders.image(files, output_type=types.RGB, adjust_orientation=False, **placement))
    return pipeline


class DaliDecoder(Decoder):
    name = "DALI"
    formats = ("JPEG", "PNG")

    def __init__(self, device: torch.device, threads: int, hw_decoder_load: float, largest: tuple[int, int]) -> None:
        self.device, self.threads, self.hw_decoder_load, self.largest = device, threads, hw_decoder_load, largest
        # Each prefetching thread drives its own pipeline, so a failure belongs to one known batch.
        self.local = threading.local()

    def decode(self, files: Sequence[np.ndarray]) -> list[Tensor]:
        # An error ends a pipeline for good, so it is put back only once it has run.
        pipeline, self.local.pipeline = getattr(self.local, "pipeline", None), None
        if pipeline is None or pipeline.max_batch_size < len(files):
            pipeline = self._build(len(files))
        pipeline.feed_input("files", list(files))
        with waiting():
            (pictures,) = pipeline.run()
        self.local.pipeline = pipeline
        # Given no stream, `run` returns once the pictures are complete. They are then ours until we drop them.
        stream = _NO_STREAM if self.device.type == "cuda" else None
        return [torch.from_dlpack(picture.__dlpack__(stream=stream)).permute(2, 0, 1) for picture in pictures]

    def _build(self, count: int) -> Pipeline:
        on_gpu = self.device.type == "cuda"
        capacity = 1 << (count - 1).bit_length()  # The number of files that need decoding varies from batch to batch.
        pipeline = Pipeline(
            capacity, self.threads, self.device.index if on_gpu else None, prefetch_queue_depth=1, exec_dynamic=True
        )
        define_graph(pipeline, on_gpu=on_gpu, hw_decoder_load=self.hw_decoder_load, largest=self.largest).build()
        return pipeline
