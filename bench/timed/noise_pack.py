"""A pack of raw pixels with a benchmark's numbers of pictures, for timing all but the accuracy."""

import json
from pathlib import Path

import numpy as np

from comex_fast.data.decoding.probing import Kind, digest_of
from comex_fast.data.file_names import pack_names
from comex_fast.data.pack import CONTENT_START, RECORD, TEST, TRAIN, Tables, finish


def write_pack(path: Path, classes: int, per_class: tuple[int, int], side: int) -> None:
    """`per_class` counts the training and the test pictures."""
    parts = zip((TRAIN, TEST), per_class, strict=True)
    groups = [(part, f"n{number:08}", count) for part, count in parts for number in range(classes)]
    names = [f"{part}/{name}/{name}_{number}.png" for part, name, count in groups for number in range(count)]
    pixels = np.random.default_rng(0).integers(256, size=(len(names), 3 * side**2), dtype=np.uint8)
    records = np.zeros(len(names), RECORD)
    records["digest"] = [digest_of(picture.data) for picture in pixels]
    records["end"], records["size"], records["kind"] = 3 * side**2 * np.arange(1, 1 + len(names)), side, Kind.PLAIN
    listing = np.frombuffer(json.dumps(groups).encode(), np.uint8)
    with path.open("wb") as file:
        file.seek(CONTENT_START)
        file.write(pixels.data)
        finish(file, Tables(records.view(np.uint8), pack_names(names), listing, pack_names([])), side, is_shrunk=False)
