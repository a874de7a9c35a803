"""Pictures as data URLs, and the colours and letters that stand for labels. It loads no plotting."""

import base64
import io
from string import ascii_uppercase

from PIL import Image, ImageOps

THUMBNAIL = 72
# Tableau's ten colours, and then their pale twins.
_COLOURS = (
    "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf "
    "#aec7e8 #ffbb78 #98df8a #ff9896 #c5b0d5 #c49c94 #f7b6d2 #c7c7c7 #dbdb8d #9edae5"
)


def colour(place: int) -> str:
    return _COLOURS.split()[place % 20]


def letters(place: int) -> str:
    """A to Z, then AA. A number would be taken for a class's name, or a cluster's."""
    earlier, last = divmod(place, 26)
    return (letters(earlier - 1) if earlier else "") + ascii_uppercase[last]


def thumbnail(picture: Image.Image) -> str:
    small = ImageOps.fit(picture, (min(THUMBNAIL, *picture.size),) * 2)
    small.info = {}  # A JPEG's comment would be saved with it.
    content, kind = io.BytesIO(), "jpeg" if small.width > 32 else "png"
    small.save(content, kind, quality=85)
    return data_url(content, kind)


def data_url(content: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
