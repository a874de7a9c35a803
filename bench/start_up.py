"""The start-up of a run on a pack with ImageNet's number of pictures, from the file's name to the first batch's rows.

python -m bench.start_up
"""

import tempfile
import time
from pathlib import Path

from bench.timed.noise_pack import write_pack
from comex_fast import preset
from comex_fast.jobs.opening import read_task
from comex_fast.machine.process import started
from comex_fast.runs.manifest import Manifest
from comex_fast.training.phases import plan_pretraining

# Start-up reads no picture, so they are tiny.
_CLASSES, _PER_CLASS, _SIDE = 1000, (1281, 50), 4


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_pack(pack := Path(folder, "imagenet.pack"), _CLASSES, _PER_CLASS, _SIDE)
        config = preset("small", data_dir=pack, num_base_classes=970, num_novel_classes=30)
        with started(config.execution) as machine:
            began = time.perf_counter()
            task, _ = read_task(config, machine)
            Manifest.of(task)
            next(plan_pretraining(task, config, 1).sampler.draws(0, 1))
            print(f"{len(task.base) + len(task.novel):,} training images: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
