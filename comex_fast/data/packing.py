"""Turns files into what a pack holds of them. It runs in worker processes, and so imports no torch."""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from comex_fast.data.batching.crops import centre_crops, pixel_boxes
from comex_fast.data.decoding.pictures import Unreadable, least_side, read_picture, why_unreadable
from comex_fast.data.decoding.probing import Kind, digest_of, probe
from comex_fast.errors import InputError

_JPEG_QUALITY = 90


class Packed(NamedTuple):
    content: bytes
    digest: int
    size: tuple[int, int]
    kind: Kind


def pack_files(paths: list[str], side: int | None, as_pixels: bool, most_pixels: int | None) -> list[Packed]:
    """`most_pixels` is the caller's limit for Pillow, which a new process does not inherit."""
    Image.MAX_IMAGE_PIXELS = most_pixels
    return [packed(path, side, as_pixels) for path in paths]


def reason_for(path: str) -> str:
    """Why the file could not be packed, without the place where it lay."""
    return why_unreadable(path).replace(path, Path(path).name)


def packed(path: str, side: int | None, as_pixels: bool) -> Packed:
    """A file that cannot be read counts as damaged only if it is there, and fails a second time."""
    with suppress(OSError):
        return _readable(path, side, as_pixels)
    was_there = os.path.lexists(path)
    with suppress(OSError):
        return _readable(path, side, as_pixels)
    if not (was_there and os.path.lexists(path)):
        raise InputError(
            f"{path} is listed but not there; is its drive away? Put it back, and the same command goes on"
        )
    content = bytes(3 * side * side if as_pixels and side else 0)  # Raw pixels keep their rows evenly spaced.
    return Packed(content, digest_of(content), (0, 0), Kind.DAMAGED)


def _readable(path: str, side: int | None, as_pixels: bool) -> Packed:
    content, size, kind = _square(path, side) if as_pixels and side else _encoded(path, side)
    return Packed(content, digest_of(content), size, kind)


def _square(path: str, side: int) -> tuple[bytes, tuple[int, int], Kind]:
    picture = read_picture(path, least_side(side))
    size = np.array([picture.size])
    ((box,),) = pixel_boxes(centre_crops(size, side, 1.0).boxes, size).tolist()
    square = picture.crop(box).resize((side, side), Image.Resampling.BILINEAR)
    return square.tobytes(), square.size, Kind.UNUSUAL


def _encoded(path: str, side: int | None) -> tuple[bytes, tuple[int, int], Kind]:
    """Its own bytes, unless its shorter side is above `side`. Encoding a smaller one again would only lose detail."""
    width, height, kind = probe(path)
    if kind == Kind.DAMAGED:
        raise Unreadable
    if side is None or min(width, height) <= side:
        return Path(path).read_bytes(), (width, height), kind
    size, content = (round(width * side / min(width, height)), round(height * side / min(width, height))), io.BytesIO()
    read_picture(path, least_side(side)).resize(size, Image.Resampling.BICUBIC).save(
        content, "JPEG", quality=_JPEG_QUALITY
    )
    return content.getvalue(), size, Kind.PLAIN
