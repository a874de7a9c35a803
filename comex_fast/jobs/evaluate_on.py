"""`evaluate --on`: a finished run's answers for any labelled images, scored. It writes nothing."""

import logging
from pathlib import Path

import numpy as np
from torch import nn

from comex_fast.data.finding.labels import read_labelled
from comex_fast.data.finding.photos import numbered_classes
from comex_fast.data.images import Images
from comex_fast.errors import InputError, some_of
from comex_fast.evaluation.metrics import Metrics
from comex_fast.evaluation.pile import under_one_match
from comex_fast.inference.classifier import Classifier
from comex_fast.machine.runtime import find_device
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.manifest import UNLABELLED

logger = logging.getLogger(__name__)


def evaluate_on(run: RunFolder, source: str, device: str, module: nn.Module | None) -> Metrics:
    """Images that the run has trained on are left out. Classes are base ones by their names."""
    classifier, damaged = Classifier(run.path, find_device(device), module), list[str]()
    config, naming = classifier.config, classifier.predictor.naming
    classes = {
        name: images.readable(damaged) for name, images in read_labelled(source, "--on", config.cache_folder).items()
    }
    images, manifest, added = Images.join(list(classes.values())), run.read_manifest(), run.read_added()
    names: list[str | None] = [name for name, own in classes.items() for _ in own.paths]
    is_seen = np.isin(images.digests, manifest.digests[manifest.roles >= UNLABELLED] if manifest else [])
    rows = np.flatnonzero(~is_seen & ~np.isin(images.digests, added.digests if added else []))
    if not len(rows):
        raise InputError(f"--on {source} holds no readable image that {run} has not trained on")
    if len(rows) < len(images):
        logger.warning("%d images are left out, because the run has trained on them", len(images) - len(rows))
    if damaged:
        logger.warning("%d files are left out, because they cannot be read: %s", len(damaged), some_of(damaged))

    labels, _ = numbered_classes([names[row] for row in rows], naming.labels[: naming.num_base])
    place_of = {label: place for place, label in enumerate(naming.labels)}
    answers = classifier.stream((Path(images.paths[row]) for row in rows), reject_unfamiliar=0)
    places = np.array([place_of.get(answer.label, -1) for answer in answers])
    counts = {
        "base_unlabelled": int((labels < naming.num_base).sum()),
        "novel_train": int((labels >= naming.num_base).sum()),
    }
    return {"unseen": under_one_match(places, labels, naming.num_base), "images": counts, **config.made_by}
