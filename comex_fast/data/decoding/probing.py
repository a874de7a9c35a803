"""What the index learns about a file, decoding as little of it as it can."""

import hashlib
import os
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from comex_fast.data.decoding.pictures import (
    HUGE_PIXELS,
    SMALLEST_SIDE,
    Unreadable,
    open_picture,
    orientation,
    png_may_be_turned,
    read_picture,
    read_with_size,
)
from comex_fast.data.decoding.repair import JPEG_END, JPEG_START, PNG_END, PNG_START, has_jpeg_end

# Their libraries notice a missing end when they open the file.
_CHECKED_ON_OPENING = ("WEBP", "AVIF", "HEIF")


class Kind(IntEnum):
    DAMAGED = 0
    PLAIN = 1
    """A complete, upright, 8-bit RGB or grey JPEG or PNG: every decoder shows it the same way."""
    UNUSUAL = 2


def probe(path: str, content: bytes | None = None) -> tuple[int, int, Kind]:
    """A file's upright width and height, and its kind. Given its `content`, it is not opened."""
    with suppress(Exception), open_picture(path, content) as image:  # Decoding gives the verdict on any fault here.
        if image.width * image.height < HUGE_PIXELS and (facts := _from_header(image)):
            return facts
    try:
        return *read_with_size(path, SMALLEST_SIDE, content)[1], Kind.UNUSUAL
    except Unreadable:
        return 0, 0, Kind.DAMAGED


def digest_of(content: bytes | memoryview) -> int:
    """64 bits of SHA-256. Among ten million images, two share them once in 300,000 collections."""
    return _shortened(hashlib.sha256(content).digest())


def file_digest(path: str) -> int:
    with Path(path).open("rb") as file:
        return _shortened(hashlib.file_digest(file, "sha256").digest())


def holds(path: str, digest: int) -> bool:
    """Whether a file is there, with this content."""
    with suppress(OSError):
        return file_digest(path) == digest
    return False


def read_photo(path: str, digest: int, least: int) -> Image.Image:
    """As `read_picture`, unless another photo has taken this one's path."""
    if not holds(path, digest):
        raise Unreadable("it is no longer there")
    return read_picture(path, least)


def complete_format(content: np.ndarray) -> str | None:
    """JPEG or PNG, if these bytes begin and end as one does."""
    head, tail = content[:8].tobytes(), content[-8:].tobytes()
    if head.startswith(JPEG_START) and tail.endswith(JPEG_END):
        return "JPEG"
    return "PNG" if (head, tail) == (PNG_START, PNG_END) else None


def _from_header(image: Any) -> tuple[int, int, Kind] | None:
    """None where only decoding can tell."""
    (width, height), is_plain = image.size, image.mode in ("RGB", "L") and not image.has_transparency_data
    if image.format == "PNG":
        content = _whole(image.fp)
        is_plain &= image.tile[0].args == image.mode  # 16-bit colour also has mode RGB.
        is_plain &= content.endswith(PNG_END) and not png_may_be_turned(content)
        return (width, height, Kind.PLAIN) if is_plain else None
    if image.format in ("JPEG", "MPO"):
        if is_plain and image.format == "JPEG" and orientation(image) == 1 and _ends_with(image.fp, JPEG_END):
            return width, height, Kind.PLAIN
        if not has_jpeg_end(_whole(image.fp)):
            return None
    elif image.format not in _CHECKED_ON_OPENING:
        return None
    return (height, width, Kind.UNUSUAL) if 5 <= orientation(image) <= 8 else (width, height, Kind.UNUSUAL)


def _whole(file: Any) -> bytes:
    file.seek(0)
    return file.read()


def _ends_with(file: Any, trailer: bytes) -> bool:
    file.seek(-len(trailer), os.SEEK_END)
    return file.read() == trailer


def _shortened(digest: bytes) -> int:
    return int.from_bytes(digest[:8], signed=True)
