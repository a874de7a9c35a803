"""The loader that works everywhere: Pillow in threads, which release the GIL to decode and resize."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from comex_fast.data.crops import Crops
from comex_fast.data.loader import DecodingLoader, upload


class TorchLoader(DecodingLoader[Image.Image]):
    bytes_per_pixel = 4  # Pillow pads RGB.

    def convert(self, picture: Image.Image) -> Image.Image:
        return picture

    def load(self, rows: np.ndarray, groups: Sequence[Crops]) -> list[Tensor]:
        batches = [np.empty((len(crops.boxes), len(rows), 3, crops.size, crops.size), np.uint8) for crops in groups]

        def fill(position: int) -> None:
            picture = self.decoded(int(rows[position]))
            for batch, crops in zip(batches, groups, strict=True):
                for view, box in enumerate(crops.boxes[:, position]):
                    batch[view, position] = cut(picture, box, crops.size, self.interpolation)

        list(self.pool.map(fill, range(len(rows))))
        return [upload(batch, self.device) for batch in batches]


def cut(picture: Image.Image, box: np.ndarray, size: int, interpolation: str) -> np.ndarray:
    """One box of `Crops` as uint8 [3, size, size]."""
    left, top, right, bottom = (box.clip(0, 1) * (picture.size * 2)).tolist()
    region = min(left, right), top, max(left, right), bottom
    pixels = np.asarray(picture.resize((size, size), Image.Resampling[interpolation.upper()], region))
    return (pixels[:, ::-1] if left > right else pixels).transpose(2, 0, 1)
