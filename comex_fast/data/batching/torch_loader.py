"""The loader that works everywhere: Pillow decodes and torch resizes, in threads, as both release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from comex_fast.data.batching.crops import Crops, pixel_boxes
from comex_fast.data.batching.loader import DecodingLoader
from comex_fast.data.loading_lock import waiting
from comex_fast.io.progress_bars import with_progress
from comex_fast.machine.transfer import upload


class TorchLoader(DecodingLoader[np.ndarray]):
    def keep(self, rows: np.ndarray) -> None:
        fitting = self.fitting(rows).tolist()
        pictures = with_progress(self.pool.map(self._picture, fitting), "decoding", len(fitting), unit="img")
        self.kept = dict(zip(fitting, pictures, strict=True))

    def load(self, rows: np.ndarray, groups: Sequence[Crops]) -> list[Tensor]:
        def picture_at(position: int) -> np.ndarray:
            return self._picture(int(rows[position]))

        return cut_views(picture_at, groups, self.interpolation, self.pool, self.device)

    def _picture(self, row: int) -> np.ndarray:
        return self.kept[row] if row in self.kept else self.read(row)


def cut_views(
    picture_at: Callable[[int], np.ndarray],
    groups: Sequence[Crops],
    interpolation: str,
    pool: Executor,
    device: torch.device,
) -> list[Tensor]:
    """`Loader.load` on the host. Each picture is asked for once, by the thread that then cuts all its views."""
    count = groups[0].boxes.shape[1]
    batches = [np.empty((len(crops.boxes), count, crops.size, crops.size, 3), np.uint8) for crops in groups]

    def fill(position: int) -> None:
        picture = picture_at(position)
        for batch, crops in zip(batches, groups, strict=True):
            for view, box in enumerate(crops.boxes[:, position]):
                batch[view, position] = cut(picture, box, crops.size, interpolation)

    with waiting():
        list(pool.map(fill, range(count)))
    return [upload(batch, device).movedim(-1, 2) for batch in batches]


def cut(picture: np.ndarray, box: np.ndarray, size: int, interpolation: str) -> np.ndarray:
    """One box of `Crops` from uint8 [H, W, 3], as [size, size, 3]. Torch's uint8 resize is Pillow's, vectorised."""
    height, width, _ = picture.shape
    left, top, right, bottom = pixel_boxes(box, np.array([width, height])).tolist()
    region = np.ascontiguousarray(picture[top:bottom, min(left, right) : max(left, right)])
    # numpy would give the new axis a stride of 0, which hides the layout from torch and doubles the time.
    batch = torch.from_numpy(region).unsqueeze(0).permute(0, 3, 1, 2)
    resized = interpolate(batch, size, mode=interpolation, antialias=True)
    return (resized.flip(3) if left > right else resized)[0].permute(1, 2, 0).numpy()
