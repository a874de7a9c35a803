"""Decoders that take a whole batch of files, and how a bad file is told from a failing decoder."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import Tensor

from comex_fast.data.loading_lock import waiting
from comex_fast.errors import TrainingError

# DALI, nvJPEG and torchvision all report this as a plain RuntimeError.
_NO_MEMORY = re.compile("out of memory|can't allocate|bad_alloc|allocator_failure|MemoryAllocation", re.IGNORECASE)


class Decoder(ABC):
    name: str
    formats: tuple[str, ...]
    """Pillow's names for the formats that it reads."""

    @abstractmethod
    def decode(self, files: Sequence[np.ndarray]) -> list[Tensor]:
        """Each file's bytes as a picture on the device, uint8 [3, H, W]. One bad file fails the whole call."""

    def decode_each(self, files: Sequence[np.ndarray]) -> Sequence[Tensor | None]:
        """As `decode`, with None for a bad file: one that fails alone, while a good one decodes."""
        if not files:
            return []
        outcome = self._attempt(files)
        if isinstance(outcome, list):
            return outcome
        singles = [self._attempt([file]) for file in files]
        pictures = [single[0] if isinstance(single, list) else None for single in singles]
        if all(picture is not None for picture in pictures) or self.fault():
            raise TrainingError(f"{self.name} failed to decode a batch, and no file is the cause: {outcome}")
        return pictures

    def fault(self) -> str | None:
        """The error that it gives for a good JPEG, if any."""
        file = io.BytesIO()
        Image.new("RGB", (64, 64), "teal").save(file, "JPEG")
        outcome = self._attempt([np.array(file.getbuffer())])
        return None if isinstance(outcome, list) else outcome

    def _attempt(self, files: Sequence[np.ndarray]) -> list[Tensor] | str:
        """The pictures, or the error's text. Running out of memory is raised, as no other decoder would cure it."""
        try:
            return self.decode(files)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
                raise torch.OutOfMemoryError(f"{self.name}: {error}") from error
            return str(error).strip() or type(error).__name__


class TorchvisionDecoder(Decoder):
    """nvJPEG, as torchvision's wheel bundles it."""

    name = "torchvision's GPU decoder"
    formats = ("JPEG",)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def decode(self, files: Sequence[np.ndarray]) -> list[Tensor]:
        if not hasattr(torchvision.io, "decode_jpeg"):  # torchvision 0.29 announces its removal.
            raise RuntimeError("this torchvision has no decode_jpeg")
        encoded = [torch.from_numpy(file) for file in files]
        with waiting():
            # nvJPEG writes without waiting for this stream, whose queued work may still read the memory it is given.
            torch.cuda.current_stream(self.device).synchronize()
            return torchvision.io.decode_jpeg(encoded, torchvision.io.ImageReadMode.RGB, self.device)
