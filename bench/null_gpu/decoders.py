"""Stand-ins for the GPU decoders of torchvision and DALI.

With values, the same library decodes on the CPU. When counting, a picture is only memory of its size, so that what is
left to time is the loader's own work.
"""

import io
from collections.abc import Callable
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


def _standing_in(decode_on_cpu: Callable[..., Any]) -> Callable[..., Any]:
    sizes: dict[bytes, tuple[int, int]] = {}

    def blank(file: Tensor, device: torch.device) -> Tensor:
        content = file.numpy()
        key = content[-64:].tobytes()  # nvJPEG reads a header far faster than Pillow does.
        if key not in sizes:
            sizes[key] = Image.open(io.BytesIO(content.tobytes())).size
        width, height = sizes[key]
        return torch.empty(3, height, width, dtype=torch.uint8, device=device)

    def decode_jpeg(files: list[Tensor], mode: Any, device: torch.device) -> list[Tensor]:
        if has_no_values():
            return [blank(file, device) for file in files]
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
                shapes = outputs.as_array().tolist()
                return [[torch.empty(*shape[:2], 3, dtype=torch.uint8, device=self.card) for shape in shapes]]
            return [[torch.from_dlpack(output).to(self.card) for output in outputs]]

    dali.Pipeline, dali.fn.decoders.image = Pipeline, decoder
