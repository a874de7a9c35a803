"""What a file means as a picture. Every loader either calls `read_picture` or is known to agree with it."""

import os
from enum import IntEnum
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

# Pillow cannot read these, but a phone's photos must be listed as skipped and not vanish.
_HEIC = (".heic", ".heif")
EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
# Pillow reports a malformed file through any of these.
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
_SIGNATURES = {"JPEG": b"\xff\xd8", "PNG": b"\x89PNG"}
_TRAILERS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class Kind(IntEnum):
    DAMAGED = 0
    PLAIN = 1
    """A complete, upright, 8-bit RGB or grey JPEG or PNG: every decoder shows it the same way."""
    UNUSUAL = 2


def is_picture_name(name: str) -> bool:
    return not name.startswith(".") and name.lower().endswith(EXTENSIONS + _HEIC)


def upright_rgb(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and over white where it is transparent."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_picture(path: str | Path) -> Image.Image:
    with Image.open(path) as image:
        return upright_rgb(image)


def probe(path: str) -> tuple[int, int, Kind]:
    """A file's upright width and height, and its kind. A plain file is judged by its header and last bytes."""
    try:
        with open(path, "rb") as file, Image.open(file) as image:  # noqa: PTH123 (a hot path)
            trailer = _TRAILERS.get(image.format or "")
            if trailer and _is_plain(image):
                file.seek(-len(trailer), os.SEEK_END)
                if file.read() == trailer:
                    return *image.size, Kind.PLAIN
        return *read_picture(path).size, Kind.UNUSUAL
    except DECODING_ERRORS:
        return 0, 0, Kind.DAMAGED


def complete_format(content: np.ndarray) -> str | None:
    """JPEG or PNG, if these bytes begin and end as one does."""
    head, tail = content[:8].tobytes(), content[-8:].tobytes()
    for name, trailer in _TRAILERS.items():
        if head.startswith(_SIGNATURES[name]) and tail.endswith(trailer):
            return name
    return None


def why_unreadable(path: str) -> str:
    try:
        read_picture(path)
    except DECODING_ERRORS as error:
        return "HEIC is not supported; export it as JPEG" if path.lower().endswith(_HEIC) else str(error)
    return "it could not be read while the run loaded it"


def _is_plain(image: ImageFile.ImageFile) -> bool:
    if image.mode not in ("RGB", "L") or image.has_transparency_data:
        return False
    if image.format == "PNG":  # 16-bit colour also has mode RGB, and asking a PNG for its EXIF decodes it.
        return image.tile[0].args == image.mode and "exif" not in image.info
    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1
