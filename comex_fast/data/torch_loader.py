"""The loader that works everywhere: Pillow decodes and torch resizes, in threads, as both release the GIL."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from comex_fast.data.crops import Crops
from comex_fast.data.loader import DecodingLoader, upload


class TorchLoader(DecodingLoader[np.ndarray]):
    def convert(self, picture: Image.Image) -> np.ndarray:
        return np.array(picture)

    def load(self, rows: np.ndarray, groups: Sequence[Crops]) -> list[Tensor]:
        batches = [np.empty((len(crops.boxes), len(rows), crops.size, crops.size, 3), np.uint8) for crops in groups]

        def fill(position: int) -> None:
            picture = self.decoded(int(rows[position]))
            for batch, crops in zip(batches, groups, strict=True):
                for view, box in enumerate(crops.boxes[:, position]):
                    batch[view, position] = cut(picture, box, crops.size, self.interpolation)

        list(self.pool.map(fill, range(len(rows))))
        return [upload(batch, self.device).movedim(-1, 2) for batch in batches]


def cut(picture: np.ndarray, box: np.ndarray, size: int, interpolation: str) -> np.ndarray:
    """One box of `Crops` from uint8 [H, W, 3], as [size, size, 3]. Torch's uint8 resize is Pillow's, vectorised."""
    height, width, _ = picture.shape
    left, top, right, bottom = (
        round(share * side) for share, side in zip(box.tolist(), (width, height) * 2, strict=True)
    )
    first, top = min(left, right, width - 1), min(top, height - 1)  # A damaged file's stand-in may be tiny.
    region = np.ascontiguousarray(picture[top : max(bottom, top + 1), first : max(left, right, first + 1)])
    resized = interpolate(torch.from_numpy(region[None]).permute(0, 3, 1, 2), size, mode=interpolation, antialias=True)
    pixels = resized[0].permute(1, 2, 0).numpy()
    return pixels.take(np.arange(size - 1, -1, -1), 1) if left > right else pixels
