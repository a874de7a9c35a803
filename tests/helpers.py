"""Small data sets and runs that several test files use."""

import csv
import hashlib
import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import comex_fast
from comex_fast import preset
from comex_fast.cli import main
from comex_fast.encoders import from_scratch
from comex_fast.encoders.encoder import Encoder
from comex_fast.io.csv_output import write_csv
from comex_fast.jobs.opening import new_model, open_feed, read_task
from comex_fast.machine.process import started
from comex_fast.settings.groups import flag
from comex_fast.training.step import Step
from comex_fast.training.trainer import Trainer
from comex_kernels.backends import HAS_TRITON

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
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
STORED = {"encoder": "deepnet", "width": 4, "optimiser": "muon", "warmup_share": 0.1, "target_epochs": 1}
STORED |= {"head_epochs": 1, "views": 1, "queue_size": 0, "base_share": 0.375, "num_heads": 1}


def tiny(out, **settings):
    """The digits, five steps to an epoch of discovery."""
    return preset("digits", **TINY | {"out": out, "report": False} | settings)


@contextmanager
def trainer_for(config):
    """An untrained run's trainer and task."""
    with started(config.execution) as machine:
        (task, _), model = read_task(config, machine), new_model(config, machine)
        yield Trainer(config, machine, model, open_feed(task, model, config, machine)), task


def without_batch_norm(preprocessing):
    """Each rank's batch-norm statistics are its own, and nothing else should differ."""
    return Encoder(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten()), 144, preprocessing)


def stored_curve(out, **settings):
    """Trains two rounds of stored targets."""
    own = {"target_epochs": 2, "epochs": 4, "views": 1, "queue_size": 0, "base_share": 0.375, "equal_classes": True}
    own |= {"label_smoothing": 0.2, "noise": 0.0, "base_lr": 0.02, "log_every": 1, "calibrate": False}
    own |= {"overcluster_factor": 2}  # With more, rounding decides the clusters of so few images.
    with patch.dict(from_scratch.FROM_SCRATCH, convnet=without_batch_norm):
        comex_fast.train(tiny(out, **own | settings))


def assert_follows_the_stored_curve(run):
    losses = [json.loads(line)["loss"] for line in (run / "log.jsonl").read_text().splitlines()]
    expected = json.loads((Path(__file__).parent / "runs/stored_loss_curve.json").read_text())
    assert losses == pytest.approx(expected, rel=2e-3)


def stop_at(monkeypatch, number):
    call, steps = Step.__call__, iter(range(1, 10**6))
    monkeypatch.setattr(
        Step, "__call__", lambda *own: (call(*own), next(steps) == number and signal.raise_signal(signal.SIGTERM))
    )


def tiny_flags(out, **settings):
    values = TINY | {"out": out} | settings
    return ["--no-report", *(word for name, value in values.items() for word in (flag(name), str(value)))]


def torchrun(ranks, *arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    run = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]
    return run


def blobs(sizes, seed, dim=32):
    """Features around one fixed centre for each class, and their labels."""
    centres, labels = np.random.default_rng(0).normal(size=(len(sizes), dim)), np.repeat(np.arange(len(sizes)), sizes)
    features = centres[labels] + 0.3 * np.random.default_rng(seed).normal(size=(len(labels), dim))
    return torch.from_numpy(features).float(), labels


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


KNOWN = ["<b>ant & co", "=bee", "café"]
PILE = {"<b>ant & co": 8, "café": 8, "large": 70, "medium": 30, "small": 15}


def scene(name, seed, size=(24, 24)):
    """A picture of one class: its own colour, under a faint pattern."""
    colours = ["red", "green", "blue", "yellow", "magenta", "cyan"]
    colour = dict(zip(dict.fromkeys([*KNOWN, *PILE]), colours, strict=True))[name]
    return Image.blend(Image.new("RGB", size, colour), photo(seed, size), 0.25)


def write_album(root):
    """Labelled classes, and a pile of unequal new ones with some known images, in mixed sizes and formats."""
    seeds = iter(range(10**6))
    for folder, counts in ("known", dict.fromkeys(KNOWN, 20)), ("pile", PILE):
        for name, count in counts.items():
            (root / folder / name).mkdir(parents=True)
            for seed in [next(seeds) for _ in range(count)]:
                file = f"{seed * 7919 % 10007}\"'><img src=x onerror=alert(1)>.{['png', 'jpg', 'webp'][seed % 3]}"
                scene(name, seed, (20 + seed % 7, 20 + seed % 11)).save(root / folder / name / file)
    return root


def album_config(root, encoder, out, **settings):
    small = {"image_size": 16, "device": "cpu", "precision": "fp32", "report": False}
    # Colour is all that tells these classes apart.
    plain = {"jitter_prob": 0.0, "grey_prob": 0.0, "hidden_dim": 32, "proj_dim": 16}
    plain = plain if settings.keys() & {"method", "labels_from", "recipe"} else {}
    folders = {"labelled": root / "known", "unlabelled": root / "pile", "encoder": encoder, "out": out}
    return preset(**small | plain | folders | settings)


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        rows = csv.DictReader(file)
        return [{name: cell for name, cell in row.items() if not name.startswith("version ")} for row in rows]


def assert_same_weights(first_run, second_run, tolerance=0.0):
    first, second = (load_file(run / "model.safetensors") for run in (first_run, second_run))
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def labels_of(run):
    return {row["path"]: row["label"] for row in read_rows(run / "assignments.csv")}


def photos_of(run, folder):
    """The paths in assignments.csv that lie in a folder of this name."""
    return [path for path in labels_of(run) if Path(path).parent.name == folder]


def correct(run, *pairs):
    write_csv(run / "corrections.csv", ["path", "label"], pairs)


def thawed(name, target, run="run"):
    """A copy of a run in tests/runs/ with its pictures, as if it had been trained in `target`."""
    root = shutil.copytree(Path(__file__).parent / "runs" / name, target)
    if run != "run":
        shutil.rmtree(root / "run")
        (root / run).rename(root / "run")
    for archive in root.glob("*.tar.xz"):
        shutil.unpack_archive(archive, root, filter="data")
    places = {"reviewed": "/photos/", "unfinished-fast": "/photos/fast/", "unfinished-stored": "/photos/stored/"}
    was, now = places[name], f"{root}/"
    for file in (root / "run").iterdir():
        if file.suffix in (".json", ".csv"):
            file.write_bytes(file.read_bytes().replace(was.encode(), now.encode()))
    if (pile := root / "run/pile.safetensors").exists():
        tensors = {name: tensor.clone() for name, tensor in load_file(pile).items()}
        paths = tensors["paths"].numpy().tobytes().replace(was.encode(), now.encode())
        save_file(tensors | {"paths": torch.tensor(list(paths), dtype=torch.uint8)}, pile)
        written = hashlib.sha256((root / "run/assignments.csv").read_bytes()).hexdigest()
        (root / "run/.assignments.csv.sha256").write_text(written)
    return root


def more_photos(folder, first_seed, **counts):
    """Of these colours, as `scene` makes them."""
    colours = [colour for colour, count in counts.items() for _ in range(count)]
    for seed, colour in enumerate(colours, first_seed):
        (folder / colour).mkdir(parents=True, exist_ok=True)
        picture = Image.blend(Image.new("RGB", (24, 24), colour), photo(seed, (24, 24)), 0.25)
        picture.save(folder / colour / f"{seed}.png")
    return folder


def contents_in(folder, without=None):
    """Of the real files at any depth that are no tables. A link holds nothing."""
    files = (
        file for file in folder.rglob("[!.]*") if file.is_file() and not file.is_symlink() and file.suffix != ".csv"
    )
    return {file.read_bytes() for file in files if not (without and file.is_relative_to(without))}


def command(*words):
    return main(list(map(str, words)))
