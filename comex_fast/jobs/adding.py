"""`refine --add`: encodes the photos that a run does not have yet."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from comex_fast.config import Config, Execution
from comex_fast.data.images import Images
from comex_fast.data.index import index_files, walk
from comex_fast.data.pictures import why_unreadable
from comex_fast.errors import InputError
from comex_fast.jobs.parts import new_model, open_features
from comex_fast.machine.process import started
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.manifest import HELD_OUT
from comex_fast.runs.pile import Pile

logger = logging.getLogger(__name__)


def with_new_photos(run: RunFolder, pile: Pile, places: Sequence[Path], device: str) -> Pile:
    """The new ones wait for a group. A file that has changed since the run took it in counts as new."""
    stored = run.read_config()
    execution = Execution(device=device, compile=False, cuda_graph=False, cache_dir=stored.execution.cache_dir)
    config = stored.with_settings(**vars(execution))
    found = _readable_photos(places, config)
    own = dict(zip(map(os.path.realpath, pile.paths), range(len(pile)), strict=True))
    rows = np.array([own.get(os.path.realpath(path), -1) for path in found.paths])
    is_own = (rows >= 0) & ((pile.digests[rows] == found.digests) | (pile.known[rows] >= 0))
    manifest = run.read_manifest()
    is_held_out = np.isin(found.digests, manifest.digests[manifest.roles == HELD_OUT] if manifest else [])
    is_new = ~is_own & ~is_held_out
    logger.info("%d photos are new; the run has the other %d", is_new.sum(), (~is_new).sum())
    # `report` may have taken one in from the pile's folder already.
    pile = replace(pile, is_added=pile.is_added | (np.isin(np.arange(len(pile)), rows[is_own]) & pile.is_waiting))
    if not is_new.any():
        return pile

    images = found.take(np.flatnonzero(is_new))
    with started(config.execution) as machine:
        model = new_model(config, machine)
        run.load_model(model)
        source = open_features(images, model.encoder, config, machine)
        features = source.features(np.arange(len(images)))
    every = np.ones(len(images), bool)
    photos = Pile.of(images, features, np.full(len(images), -1), is_added=every, is_waiting=every)
    is_replaced = np.isin(np.arange(len(pile)), rows[is_new])
    return pile.take(~is_replaced) + photos.take(~np.isin(np.arange(len(images)), list(source.damaged)))


def _readable_photos(places: Sequence[Path], config: Config) -> Images:
    if missing := [str(place) for place in places if not place.exists()]:
        raise InputError(f"there is no file or folder {', '.join(missing)}")
    paths: dict[str, str] = {}
    for place in (place.absolute() for place in places):
        for path in [path for _, names in walk(place) for path in names] if place.is_dir() else [str(place)]:
            paths.setdefault(os.path.realpath(path), path)
    damaged: list[str] = []
    images = index_files(list(paths.values()), config.cache_folder).readable(damaged)
    for path in damaged:
        logger.warning("Skipping %s: %s", path, why_unreadable(path))
    if not len(images):
        raise InputError("--add holds no readable photo")
    return images
