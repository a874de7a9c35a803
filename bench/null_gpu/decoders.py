"""Stand-ins for the GPU decoders of torchvision and DALI.

With values, the same library decodes on the CPU. When counting, a picture is only memory of its size, so that what is
left to time is the loader's own work.
"""

import ctypes
import io
import math
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torchvision
from PIL import Image
from torch import Tensor

from bench.null_gpu import has_no_values


def install() -> None:
    torchvision.io.decode_jpeg = _standing_in(torchvision.io.decode_jpeg)
    if find_spec("nvidia.dali"):
        _replace_dali()


def _blanks(shapes: list[tuple[int, int, int]], device: torch.device) -> list[Tensor]:
    """Uninitialised pictures from one native call, as a real decoder's are. A call for each would churn the GIL."""
    memory = torch.empty(sum(map(math.prod, shapes)), dtype=torch.uint8, device=device)
    return list(torch._utils._unflatten_dense_tensors(memory, list(map(_template, shapes))))


@cache
def _template(shape: tuple[int, int, int]) -> Tensor:
    return torch.empty(shape, device="meta")


def _standing_in(decode_on_cpu: Callable[..., Any]) -> Callable[..., Any]:
    shapes: dict[bytes, tuple[int, int, int]] = {}

    def shape_of(file: Tensor) -> tuple[int, int, int]:
        key = ctypes.string_at(file.data_ptr() + max(0, file.numel() - 64), min(64, file.numel()))
        if key not in shapes:  # nvJPEG reads a header far faster than Pillow does.
            width, height = Image.open(io.BytesIO(file.numpy().tobytes())).size
            shapes[key] = 3, height, width
        return shapes[key]

    def decode_jpeg(files: list[Tensor], mode: Any, device: torch.device) -> list[Tensor]:
        if has_no_values():
            return _blanks(list(map(shape_of, files)), device)
        return [picture.contiguous().to(device) for picture in decode_on_cpu(files, mode)]

    return decode_jpeg


def _replace_dali() -> None:
    """DALI has its own copy of the CUDA runtime. So its pipeline runs on the CPU, and its outputs are then moved."""
    from nvidia import dali

    real_pipeline, real_decoder = dali.Pipeline, dali.fn.decoders.image

    def decoder(files: Any, **options: Any) -> Any:
        pipeline = real_pipeline.current()
        if getattr(pipeline, "card", None) is None:
            return real_decoder(files, **options)
        if has_no_values():
            return dali.fn.peek_image_shape(files)
        return real_decoder(files, **options | {"device": "cpu"})

    class Pipeline(real_pipeline):  # type: ignore[misc, valid-type]
        def __init__(self, batch_size: int, threads: int, device_id: int | None, **options: Any) -> None:
            super().__init__(batch_size, threads, None, **options)
            self.card = None if device_id is None else torch.device("cuda", device_id)

        def run(self) -> Any:
            (outputs,) = super().run()
            if self.card is None:
                return [outputs]
            if has_no_values():
                return [_blanks([(height, width, 3) for height, width, _ in outputs.as_array().tolist()], self.card)]
            return [[torch.from_dlpack(output).to(self.card) for output in outputs]]

    dali.Pipeline, dali.fn.decoders.image = Pipeline, decoder
