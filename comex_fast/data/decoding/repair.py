"""Second tries at a JPEG or PNG file whose pixels are whole, but which Pillow refuses."""

import io
import struct
from contextlib import suppress

from PIL import Image

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
PNG_START, PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_START_OF_SCAN = 0xDA
# All application segments but JFIF's and Adobe's, which say what the colours mean.
_METADATA_SEGMENTS = {*range(0xE1, 0xEE), 0xEF}


def repaired(content: bytes) -> tuple[bytes, Image.Exif]:
    """The file without its metadata and with its end marker, and what can be read of its EXIF."""
    if content.startswith(PNG_START):
        content, raw_exif = _bare_png(content)
    else:
        content, raw_exif = _bare_jpeg(content)
        if not has_jpeg_end(content) and _lacks_only_its_end(scans := content.removesuffix(JPEG_END[:1])):
            content = scans + JPEG_END
    exif = Image.Exif()
    with suppress(Exception):  # Pillow's parser raises whatever a malformed field leads to.
        exif.load(raw_exif)
    return content, exif


def has_jpeg_end(content: bytes) -> bool:
    """Whether the main picture ends. Its thumbnail has an end of its own, and phones append depth maps and videos."""
    return JPEG_END in _bare_jpeg(content)[0]


def _bare_png(content: bytes) -> tuple[bytes, bytes]:
    parts, exif, start = [PNG_START], b"", len(PNG_START)
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        chunk = content[start : start + length + 12]
        if kind in _PIXEL_CHUNKS:
            parts.append(chunk)
        elif kind == b"eXIf":
            exif = chunk[8:-4]
        start += len(chunk)
    return b"".join(parts), exif


def _bare_jpeg(content: bytes) -> tuple[bytes, bytes]:
    parts, exif, start = [JPEG_START], b"", len(JPEG_START)
    while start + 4 <= len(content) and content[start + 1] != _START_OF_SCAN:
        kind, length = struct.unpack_from(">xBH", content, start)
        segment = content[start : start + length + 2]
        if kind not in _METADATA_SEGMENTS:
            parts.append(segment)
        elif segment[4:].startswith(b"Exif"):
            exif = exif or segment[4:]  # Pillow goes by the first, too.
        start += len(segment)
    return b"".join([*parts, content[start:]]), exif


def _lacks_only_its_end(content: bytes) -> bool:
    """If no data is missing, then the bytes that follow it cannot change the picture."""
    pictures = [Image.open(io.BytesIO(content + 64 * filler + JPEG_END)) for filler in (b"\x00", b"\xa5")]
    return pictures[0].tobytes() == pictures[1].tobytes()
