"""What test_jobs.py runs under torchrun: one run eager, one from a graph, one stopped in it, and stored targets."""

import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch

import comex_fast
from comex_fast.errors import Stopped
from comex_fast.training.step import Step

sys.path.insert(0, str(Path(__file__).parent.parent))
from helpers import STORED, tiny


def train(out, **settings):
    """Fifteen steps of discovery, of which eleven warm up."""
    comex_fast.train(tiny(out, device="cuda", backend="torch", noise=0.0, base_lr=0.02, **{"epochs": 3} | settings))


def stop_in_the_second_replay(step, batch, call=Step.__call__):
    call(step, batch)
    if step.graphed.calls == 13:
        os.kill(os.getpid(), signal.SIGTERM)


def main(out):
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    train(out / "eager", cuda_graph=False)
    stored = STORED | {"head_epochs": 0, "epochs": 4, "target_epochs": 3, "equal_classes": True}
    train(out / "stored", **stored)
    train(out / "stored-eager", cuda_graph=False, **stored)
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay) as replay:
        train(out / "graph")
    (out / f"replays-{os.environ['RANK']}").write_text(str(replay.call_count))
    try:
        with patch.object(Step, "__call__", stop_in_the_second_replay):
            train(out / "resumed")
    except Stopped:
        train(out / "resumed")
        torch.distributed.destroy_process_group()  # While the exception still holds the stopped run's frames.
    else:
        raise AssertionError("the run did not stop")


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    main(Path(sys.argv[1]))
