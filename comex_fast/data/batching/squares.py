"""Decodes a whole data set into one tensor on the device."""

import numpy as np
import torch
from torch import Tensor

from comex_fast.data.batching.crops import centre_crops
from comex_fast.data.batching.loader import DecodingLoader
from comex_fast.data.batching.prefetch import prefetched
from comex_fast.data.batching.torch_loader import cut
from comex_fast.io.progress_bars import with_progress
from comex_fast.machine.transfer import upload

_CHUNK = 512


def central_squares(decoder: DecodingLoader, size: int) -> Tensor:
    """uint8 [n, 3, size, size]. `decoder` takes the pictures that are not tiny, and those that failed to decode."""
    images, device = decoder.images, decoder.device
    if images.pixels is not None and images.pixels.shape[1:3] == (size, size):
        return upload(images.pixels.transpose(0, 3, 1, 2), device)

    on_host, is_left = np.empty((len(images), 3, size, size), np.uint8), np.ones(len(images), bool)
    for row, picture in images.tiny_pictures(decoder.workers):
        if picture.shape[:2] == (size, size):
            square = picture
        else:
            box = centre_crops(images.sizes[[row]], size, 1.0).boxes[0, 0]
            square = cut(picture, box, size, decoder.interpolation)
        on_host[row], is_left[row] = square.transpose(2, 0, 1), False
    squares = torch.from_numpy(on_host).to(device)

    def decode(rows: np.ndarray) -> list[Tensor]:
        return decoder.load(rows, [centre_crops(images.sizes[rows], size, 1.0)])

    left = np.flatnonzero(is_left)
    chunks = [left[start : start + _CHUNK] for start in range(0, len(left), _CHUNK)]
    loaded = prefetched(decode, chunks, decoder.prefetch, device)
    for rows, (views,) in zip(with_progress(chunks, "decoding", unit="batch"), loaded, strict=True):
        squares.index_copy_(0, upload(rows, device), views[0])
    return squares
