"""Says before a run on a card that it would wait for its pictures to be decoded, and how a pack mends that."""

import math
import shlex
from pathlib import Path

import numpy as np

from comex_fast.data.images import Images
from comex_fast.settings.groups import RESIDENT_SIZE

# An H200 decodes 25,000 JPEGs of ImageNet's usual size a second, and trains on 52,000 images of 3.6 GFLOP each.
_PIXELS_A_SECOND = 25_000 * 500 * 375
_FLOP_A_SECOND = 52_000 * 3.6e9
# With fewer images, an epoch waits for well under a second.
_FEWEST_IMAGES = 20_000
_ROOM_TO_CROP = 1.25


def advice(images: Images, image_size: int, flop_per_image: float, data_dir: str | Path | None) -> str | None:
    """None if the decoder keeps up, or a pack cannot help. `flop_per_image` covers all its views, forward and back."""
    if data_dir is None or len(images) < _FEWEST_IMAGES or image_size <= RESIDENT_SIZE or images.pixels is not None:
        return None
    if images.pack and (images.pack.pixels is not None or images.pack.is_shrunk):
        return None
    side = math.ceil(_ROOM_TO_CROP * image_size)
    decoding_seconds = images.sizes.astype(np.int64).prod(1).mean() / _PIXELS_A_SECOND
    training_seconds = flop_per_image / _FLOP_A_SECOND
    if decoding_seconds <= training_seconds or np.median(images.sizes.min(1)) <= side:
        return None

    place = Path(data_dir).expanduser().resolve()
    source, name = ("FOLDER", place.stem) if images.pack else (str(place), place.name)
    target = str(place.parent / f"{name}-{side}.pack")
    command = shlex.join(["comex-fast", "pack", source, target, "--pixels", "--size", str(side)])
    where = ", where FOLDER is the one that was packed" if images.pack else ""
    return (
        f"Decoding these pictures takes about {decoding_seconds / training_seconds:.1f} times as long as training on "
        f"them, so the card will wait. A pack of their central squares needs no decoding: run `{command}`{where}, "
        f"and then train with --data-dir {shlex.quote(target)}"
    )
