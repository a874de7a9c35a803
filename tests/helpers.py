"""Small data sets and runs that several test files use."""

import sys

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from comex_fast import preset
from comex_fast.config import flag

PROGRAM = [sys.executable, "-m", "comex_fast"]
TINY = {
    "recipe": "paper",
    "train_per_class": 16,
    "test_per_class": 4,
    "batch_size": 32,
    "pretrain_epochs": 1,
    "epochs": 2,
    "warmup_epochs": 0,
    "hidden_dim": 16,
    "proj_dim": 8,
    "num_heads": 2,
    "queue_size": 24,
    "device": "cpu",
    "precision": "fp32",
    "loader": "torch",
}


def tiny(out, **settings):
    """The digits, five steps to an epoch of discovery."""
    return preset("digits", **TINY | {"out": out} | settings)


def tiny_flags(out, **settings):
    return [word for name, value in (TINY | {"out": out} | settings).items() for word in (flag(name), str(value))]


def photo(seed, size=(120, 90)):
    """Smooth and colourful, like a photograph."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_tree(root, classes=("ant", "bee", "cat", "dog"), train=6, test=2, size=(40, 30), test_folder="test"):
    seeds = iter(range(10**6))
    for part, count in ("train", train), (test_folder, test):
        for name in classes:
            (root / part / name).mkdir(parents=True)
            for seed in [next(seeds) for _ in range(count)]:
                photo(seed, size).save(root / part / name / f"{seed * 7919 % 10007:05d}.jpg")
    return root


def assert_same_weights(first_run, second_run, tolerance=0.0):
    first, second = (load_file(run / "model.safetensors") for run in (first_run, second_run))
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)
