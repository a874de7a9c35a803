"""The start-up of a run on a pack with ImageNet's number of pictures, from the file's name to the first batch's rows.

python -m bench.start_up
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np

from comex_fast import preset
from comex_fast.data.decoding.probing import Kind
from comex_fast.data.file_names import pack_names
from comex_fast.data.pack import CONTENT_START, RECORD, TEST, TRAIN, Tables, finish
from comex_fast.jobs.opening import read_task
from comex_fast.machine.process import started
from comex_fast.runs.manifest import Manifest
from comex_fast.training.phases import plan_pretraining

_CLASSES, _PER_CLASS, _SIDE = 1000, {TRAIN: 1281, TEST: 50}, 4


def write_pack(path: Path) -> None:
    """Start-up reads no picture, so they are tiny and black."""
    groups = [(part, f"n{number:08}", count) for part, count in _PER_CLASS.items() for number in range(_CLASSES)]
    names = [f"{part}/{name}/{name}_{number}.JPEG" for part, name, count in groups for number in range(count)]
    records = np.zeros(len(names), RECORD)
    records["digest"] = np.arange(1, 1 + len(names))
    records["end"], records["size"], records["kind"] = 3 * _SIDE**2 * records["digest"], _SIDE, Kind.PLAIN
    listing = np.frombuffer(json.dumps(groups).encode(), np.uint8)
    with path.open("wb") as file:
        file.seek(CONTENT_START + int(records["end"][-1]))
        finish(file, Tables(records.view(np.uint8), pack_names(names), listing, pack_names([])), _SIDE, is_shrunk=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_pack(pack := Path(folder, "imagenet.pack"))
        config = preset("small", data_dir=pack, num_base_classes=970, num_novel_classes=30)
        with started(config.execution) as machine:
            began = time.perf_counter()
            task, _ = read_task(config, machine)
            Manifest.of(task)
            next(plan_pretraining(task, config, 1).sampler.draws(0, 1))
            print(f"{len(task.base) + len(task.novel):,} training images: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
