"""Times the way from photos to stored features: the work before the encoder, and reading a warm store.

    python -m bench.features JPEGS

The phone photos are tilings of those in JPEGS, at 4,032 x 3,024 pixels. Every other one is stored on its side.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import nn

import comex_fast
from comex_fast.data.crops import centre_crops
from comex_fast.data.index import index_folder, walk
from comex_fast.data.torch_loader import cut
from comex_fast.encoders.own_module import OwnEncoder
from comex_fast.files import write_json
from comex_fast.jobs.parts import stored_features
from comex_fast.machine.process import keep_freed_memory, started
from comex_fast.machine.runtime import hardware_name

CONFIG = comex_fast.preset("frozen", device="cpu", workers=1, prefetch=1)
_PHONE, _PHONE_PHOTOS, _ROUNDS = (4032, 3024), 24, 3


def write_phone_photos(sources: list[Image.Image], folder: Path) -> None:
    tiles = itertools.cycle(sources)
    for number in range(_PHONE_PHOTOS):
        photo, exif = Image.new("RGB", _PHONE), Image.Exif()
        for corner in itertools.product(range(0, _PHONE[0], 1008), range(0, _PHONE[1], 756)):
            photo.paste(next(tiles).resize((1008, 756), Image.Resampling.BICUBIC), corner)
        exif[ExifTags.Base.Orientation] = 6 if number % 2 else 1
        photo.save(folder / f"{number}.jpg", quality=92, exif=exif)


def decode_for_each_view(folder: Path) -> None:
    """The baseline: each of two views decodes its photo at full scale. It does no indexing."""
    size = CONFIG.preprocessing.image_size
    for path, _ in itertools.product(sorted(folder.iterdir()), range(2)):
        with Image.open(path) as photo:
            ImageOps.exif_transpose(photo, in_place=True)
            box = centre_crops(np.array([photo.size]), size, 1.0).boxes[0, 0]
            cut(np.array(photo), box, size, "bilinear")


def decode_once(folder: Path) -> None:
    """Ours, from a cold index to stored features, through an encoder that costs nothing."""
    encoder = OwnEncoder(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), CONFIG.preprocessing)
    with tempfile.TemporaryDirectory() as cache, started(CONFIG.execution) as machine:
        images = index_folder(folder, Path(cache))
        source = stored_features(images, encoder, CONFIG.with_settings(cache_dir=cache), machine)
        source.views(np.arange(len(images)), [0, 1])


def warm_store_seconds(folder: Path, count: int, encoder: str) -> float:
    """`embed` of so many distinct files, with the building of its encoder."""
    rng, paths = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(count)]
    for path in paths:
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
    # A record's size does not depend on the image size, so the smallest one fills the store soonest.
    options = {"encoder": encoder, "image_size": 14, "cache_dir": folder / ".cache", "device": "cpu"}
    comex_fast.embed(paths, **options)  # type: ignore[arg-type]
    return statistics.median(
        _seconds(time.perf_counter, lambda: comex_fast.embed(paths, **options))  # type: ignore[arg-type]
        for _ in range(_ROUNDS)
    )


def _seconds(clock: Callable[[], float], work: Callable[[], object]) -> float:
    began = clock()
    work()
    return clock() - began


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.features", description=__doc__)
    parser.add_argument("jpegs", type=Path, help="a folder of photos")
    parser.add_argument("--encoder", default=CONFIG.architecture.encoder, help="the encoder of the warm store")
    parser.add_argument("--stored", type=int, default=20_000, help="the number of photos in the warm store")
    parser.add_argument("--out", type=Path, help="also write the results to this JSON file")
    arguments = parser.parse_args()
    sources = [Image.open(path).convert("RGB") for _, paths in walk(arguments.jpegs) for path in paths]
    if not sources:
        parser.error(f"{arguments.jpegs} holds no photos")
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as phone, tempfile.TemporaryDirectory() as many:
        write_phone_photos(sources, Path(phone))
        works = [lambda: decode_for_each_view(Path(phone)), lambda: decode_once(Path(phone))]
        rounds = [[_seconds(time.process_time, work) for work in works] for _ in range(_ROUNDS)]
        warm = warm_store_seconds(Path(many), arguments.stored, arguments.encoder)
    baseline, ours = (1000 * np.median(rounds, 0) / _PHONE_PHOTOS).tolist()
    print(hardware_name(torch.device("cpu")))
    print(f"Before the encoder: {ours:.0f} ms a photo against {baseline:.0f} ms, which is {ours / baseline:.2f} of it")
    print(f"A warm store gives {arguments.stored:,} features in {warm:.1f} s")
    if arguments.out:
        before = {"baseline": baseline, "ours": ours}
        write_json(arguments.out, {"milliseconds_before_the_encoder": before, "warm_store_seconds": warm})


if __name__ == "__main__":
    main()
