"""What a file means as a picture. Every loader either calls `read_picture` or is known to agree with it."""

import io
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from comex_fast.data.decoding.repair import JPEG_START, PNG_START, repaired
from comex_fast.data.file_names import is_raw_name

with suppress(ImportError):  # A checkout on an offline machine that lacks it still reads the other formats.
    from pi_heif import register_heif_opener

    register_heif_opener()

HUGE_PIXELS = 64_000_000
"""If a picture of this size does not fit in memory, the picture is to blame and not the run's settings."""
SMALLEST_SIDE = 320
_OVERSAMPLING = 3
# These are recognised under any name. Pillow's rarer formats need their own extension.
_COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Unreadable(OSError):
    """A file that gives no picture. Its text is the reason."""


def least_side(image_size: int) -> int:
    """How far a picture's shorter side may shrink while it is decoded, for crops that end at `image_size` pixels."""
    return max(_OVERSAMPLING * image_size, SMALLEST_SIDE)


def reduction(sizes: np.ndarray, least: int | None) -> np.ndarray:
    """For sizes [..., 2], the largest power of two that leaves a shorter side of `least`. None leaves all of it."""
    # Reduced sides are rounded up. Allowing for that, a second reduction changes nothing.
    room = (sizes.min(-1) - 1) // (least - 1) if least else np.ones(sizes.shape[:-1])
    return 2 ** np.log2(np.maximum(room, 1)).astype(np.int64)


def read_picture(path: str | Path, least: int | None = None, content: bytes | None = None) -> Image.Image:
    """As `upright_rgb`. A JPEG is decoded at the reduced scale in the first place.

    Given the file's `content`, only its name is taken from `path`.
    """
    return read_with_size(path, least, content)[0]


def read_with_size(
    path: str | Path, least: int | None, content: bytes | None = None
) -> tuple[Image.Image, tuple[int, int]]:
    """The picture, and the upright width and height that it has at full scale."""
    try:
        try:
            with open_picture(path, content) as image:
                return _decode(image, least)
        except (Unreadable, MemoryError, Image.DecompressionBombError):
            raise
        except Exception:
            if not (content or _first_bytes(path)).startswith((JPEG_START, PNG_START)):
                raise
            content, exif = repaired(content or Path(path).read_bytes())
            return _decode(Image.open(io.BytesIO(content)), least, exif)
    except (Unreadable, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise Unreadable("it is damaged, or not an image in a known format") from error
    except Exception as error:  # Pillow's plugins and their libraries share no narrower base class.
        raise Unreadable(str(error).strip()) from error


def open_picture(path: str | Path, content: bytes | None = None) -> Image.Image:
    """Read only the header."""
    path = Path(path)
    if is_raw_name(path.name):
        raise Unreadable("a camera's raw files are not supported; export it as JPEG")
    if path.suffix.lower() in (".heic", ".heif", ".hif") and "HEIF" not in Image.OPEN:
        raise Unreadable("HEIC needs the package pi-heif")
    if content is None and path.is_dir():
        next(path.iterdir(), None)  # A folder is listed only if it cannot be read, which this raises, or else:
        raise Unreadable("it is a folder, of another program's previews")
    if content is None and path.exists() and not path.is_file():
        raise Unreadable("it is not a regular file")
    named = Image.registered_extensions().get(path.suffix.lower(), "")
    # Pillow hands an EPS file to Ghostscript, which would run it.
    formats = [name for name in (*_COMMON_FORMATS, named) if name in Image.OPEN and name != "EPS"]
    return Image.open(path if content is None else io.BytesIO(content), formats=formats)


def upright_rgb(source: Image.Image, least: int | None = None, exif: Image.Exif | None = None) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and over white where it is transparent.

    It is shrunk by the `reduction` that `least` allows. It is a new image without metadata, so it outlives `source`
    and is never turned twice.
    """
    image = source
    has_16_bit_colour = image.mode.startswith(("RGB", "LA")) and ";16" in str(getattr(image, "tile", ""))
    image.load()  # A TIFF file turns itself upright here.
    turn = _TO_UPRIGHT.get(orientation(image, exif))
    if image.mode.startswith(("I", "F")):
        image = _grey_in_8_bits(np.asarray(image))
    elif has_16_bit_colour and image.format != "BMP":  # A 16-bit BMP has that many for the whole pixel.
        _check_16_bit_levels(256 * int(np.asarray(image.convert("RGB")).max()))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if (factor := int(reduction(np.array(image.size), least))) > 1:
        image = image.reduce(factor)
    if turn is not None:
        image = image.transpose(turn)
    if image is source:
        image = image.copy()  # The source's `info` is not ours to empty: a format's plugin may keep its state there.
    image.info = {}
    return image


def orientation(image: Image.Image, exif: Image.Exif | None = None) -> int:
    """EXIF's number, from 1 for upright to 8. Metadata that cannot be read costs no picture.

    It alone decides how a picture is turned. The fast decoders turn none, and get only those that are upright.
    """
    with suppress(Exception):
        return int((image.getexif() if exif is None else exif)[ExifTags.Base.Orientation])
    return 1


def png_may_be_turned(content: bytes) -> bool:
    """Whether it has any chunk that `orientation` reads. One may follow the pixels, so asking would decode them."""
    return any(mark in content for mark in (b"eXIf", b"tEXtexif", b"Raw profile type exif", b"XML:com.adobe.xmp"))


def why_unreadable(path: str, content: bytes | None = None) -> str:
    try:
        read_picture(path, SMALLEST_SIDE, content)
    except Unreadable as error:
        return str(error)
    return "it could not be read while the run loaded it"


def _decode(
    image: Image.Image, least: int | None, exif: Image.Exif | None = None
) -> tuple[Image.Image, tuple[int, int]]:
    width, height = image.size
    if isinstance(image, JpegImageFile):
        factor = int(reduction(np.array(image.size), least))
        image.draft(None, (width // factor, height // factor))
    try:
        picture = upright_rgb(image, least, exif)
    except MemoryError:
        if width * height < HUGE_PIXELS:
            raise
        raise Unreadable(f"its {width} x {height} pixels do not fit in memory") from None
    was_turned = (picture.width > picture.height) != (width > height)
    return picture, (height, width) if was_turned else (width, height)


def _grey_in_8_bits(levels: np.ndarray) -> Image.Image:
    low, high = levels.min(), levels.max()
    if levels.dtype.kind != "f" and low >= 0 and high < 2**16:
        _check_16_bit_levels(int(high))
        return Image.fromarray((levels >> 8).astype(np.uint8))
    if levels.dtype.kind == "f" and low >= -0.01 and (high <= 1.01 or 16 <= high <= 255.5):
        scale = 255 if high <= 1.01 else 1
        return Image.fromarray((levels * scale).round().clip(0, 255).astype(np.uint8))
    raise Unreadable(f"its levels run from {low:g} to {high:g}, so white is unknown; save it with 8 bits")


def _check_16_bit_levels(highest: int) -> None:
    """A guess at each picture's own depth would make a dark picture as bright as a light one."""
    if 0 < highest < 2**12:
        raise Unreadable("it has at most 12 bits stored in 16, and would look black; save it with 8 bits or all 16")


def _first_bytes(path: str | Path) -> bytes:
    with suppress(OSError), Path(path).open("rb") as file:
        return file.read(8)
    return b""
