"""`refine --add`: encodes the photos that a run does not have yet, and finds those that have moved."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from comex_fast.config import Config
from comex_fast.data.decoding.pictures import why_unreadable
from comex_fast.data.finding.index import index_files, list_files
from comex_fast.data.images import Images
from comex_fast.errors import InputError
from comex_fast.review.reviewing import Review
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.manifest import HELD_OUT
from comex_fast.runs.pile import NO_CLASS, Pile
from comex_fast.settings.groups import Execution

logger = logging.getLogger(__name__)


def with_new_photos(run: RunFolder, pile: Pile, places: Sequence[Path], device: str) -> Pile:
    """The new ones wait for a group. A photo is new if no photo of the run has its content."""
    stored = run.read_config()
    execution = Execution(device=device, compile=False, cuda_graph=False, cache_dir=stored.execution.cache_dir)
    config = stored.with_settings(**vars(execution))
    found, skipped = _readable_photos(places, config)
    pile, manifest = pile.found_among(found), run.read_manifest()
    held_out = manifest.digests[manifest.roles == HELD_OUT] if manifest else np.zeros(0, np.int64)
    digests, rows = np.unique(found.digests, return_index=True)
    images = found.take(np.sort(rows[~np.isin(digests, np.append(pile.digests, held_out))]))
    logger.info("%d photos are new; the run has the other %d, or copies of them", len(images), len(found) - len(images))
    if len(images):
        photos, unreadable = _encoded(run, config, images)
        pile, skipped = pile + photos, skipped | unreadable
    for path, reason in skipped.items():
        logger.warning("Skipping %s: %s", path, reason)
    if skipped:
        run.journal.write(skipped=run.journal.note("skipped", {}) | skipped)
    return pile


def _readable_photos(places: Sequence[Path], config: Config) -> tuple[Images, dict[str, str]]:
    """Those in these files and folders, and why each other file is none."""
    if missing := [str(place) for place in places if not os.path.exists(place)]:  # noqa: PTH110 (it allows a NUL)
        raise InputError(f"there is no file or folder {', '.join(missing)}")
    paths: dict[str, str] = {}
    for place in (place.absolute() for place in places):
        for path in list_files(place) if place.is_dir() else [str(place)]:
            paths.setdefault(os.path.realpath(path), path)
    damaged: list[str] = []
    images = index_files(list(paths.values()), config.cache_folder).readable(damaged)
    if not len(images):
        raise InputError(f"there is no readable photo in {', '.join(map(str, places))}")
    return images, {path: why_unreadable(path) for path in damaged}


def _encoded(run: RunFolder, config: Config, images: Images) -> tuple[Pile, dict[str, str]]:
    from comex_fast.jobs.opening import open_features, trained_model  # They load the loaders and the kernels.
    from comex_fast.machine.process import started

    with started(config.execution) as machine:
        source = open_features(images, trained_model(run, config, machine).encoder, config, machine)
        features = source.features(np.arange(len(images)))
    every = np.ones(len(images), bool)
    photos = Pile.of(images, features, np.full(len(images), NO_CLASS), is_added=every, is_waiting=every)
    unreadable = {images.paths[row]: images.why_unreadable(row) for row in source.damaged}
    return photos.take(~np.isin(np.arange(len(images)), list(source.damaged))), unreadable


def locate(path: str | Path, folder: Path) -> int:
    """Look in a folder for the photos that have moved, and return how many are there. It adds no other photo."""
    run = RunFolder(path)
    with run.locked():
        earlier = run.read_pile()
        assert earlier is not None
        images, _ = _readable_photos([folder.expanduser()], run.read_config())
        pile = earlier.found_among(images)
        new_paths = {new for old, new in zip(earlier.paths, pile.paths, strict=True) if new != old}
        if not (found := len(new_paths & set(images.paths))):
            raise InputError(f"none of the missing photos is in {folder}")
        review = Review(run, pile)
        with review.lock:
            review.note_moves(earlier)
            run.write_pile(pile)
    return found
