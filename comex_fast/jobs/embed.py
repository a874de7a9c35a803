"""`embed`: a frozen encoder's features of any pictures, through the feature store."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from comex_fast.config import Config
from comex_fast.data.decoding.pictures import why_unreadable
from comex_fast.data.decoding.probing import Kind
from comex_fast.data.finding.datasets import as_many, read_dataset
from comex_fast.data.finding.index import index_folder
from comex_fast.data.images import Images
from comex_fast.errors import InputError, some_of
from comex_fast.jobs.opening import stored_features, trained_model
from comex_fast.jobs.planning import with_whole_patches
from comex_fast.machine.process import Machine, seed_torch, using
from comex_fast.machine.runtime import resolve
from comex_fast.machine.world import World
from comex_fast.methods.model import encoder_for
from comex_fast.runs.folder import RunFolder


def embed(pictures: Any, config: Config, module: nn.Module | None, run: RunFolder | None = None) -> Tensor:
    """With a `run`, by its trained encoder."""
    images = _images(pictures, config.cache_folder)
    _refuse_unreadable(images, np.flatnonzero(images.kinds == Kind.DAMAGED).tolist())
    machine = Machine(resolve(config.execution), World())  # Under torchrun, each rank embeds what it is given.
    device = machine.runtime.device
    with using(device):
        seed_torch(config.schedule.seed, device)
        if run:
            encoder = trained_model(run, config, machine).encoder
        else:
            encoder = encoder_for(config, module)
            if (fitting := with_whole_patches(config, encoder)) != config:
                config, encoder = fitting, encoder_for(fitting, module)
            encoder = encoder.channels_last().to(device)
        source = stored_features(images, encoder, config, machine)
        features = source.features(np.arange(len(images)))
    _refuse_unreadable(images, sorted(source.damaged))
    return features


def _images(pictures: Any, cache_dir: Path) -> Images:
    is_path = isinstance(pictures, str | os.PathLike)
    if is_path and Path(pictures).expanduser().is_dir():
        return index_folder(Path(pictures).expanduser(), cache_dir)
    pictures = as_many(pictures)
    return read_dataset(list(pictures) if isinstance(pictures, Iterator) else pictures, "images", cache_dir)[0]


def _refuse_unreadable(images: Images, rows: list[int]) -> None:
    """Leaving one out would shift the rows after it."""
    if rows:
        paths = [images.paths[row] for row in rows]
        raise InputError(f"cannot read {some_of(paths)}: {why_unreadable(paths[0])}")
