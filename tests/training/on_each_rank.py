"""What test_distributed.py runs under torchrun, and in one process to compare: `on_each_rank.py FOLDER`."""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import comex_fast
from comex_fast.encoders import from_scratch
from comex_fast.features import encoding
from comex_fast.jobs.opening import stored_features

sys.path.insert(0, str(Path(__file__).parent.parent))
from helpers import stored_curve, tiny, trainer_for, without_batch_norm


def main(out):
    stored_curve(out / "stored")
    config = tiny(out, noise=0.0, jitter_prob=0.5, base_lr=0.02, epochs=1, calibrate=False)
    with patch.dict(from_scratch.FROM_SCRATCH, convnet=without_batch_norm):
        comex_fast.train(config)
        with trainer_for(config) as (trainer, _):
            features = {}
            for images, batch in (10, 3), (26, 6), (2, 3):
                with patch.object(encoding, "BATCH", batch):
                    features[images] = trainer.feed.features(np.arange(images))
            stored = stored_features(trainer.feed.loader.images, trainer.model.encoder, config, trainer.machine)
            features[11] = stored.features(np.arange(11))
            torch.save(features, out / f"features-{trainer.machine.world.rank}.pt")


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    main(Path(sys.argv[1]))
    torch.distributed.destroy_process_group()
