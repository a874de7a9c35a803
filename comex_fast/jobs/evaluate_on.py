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
from comex_fast.evaluation.pile import named_answers, under_one_match, under_own_names
from comex_fast.inference.classifier import Classifier
from comex_fast.jobs.trained_images import are_trained_on
from comex_fast.machine.runtime import find_device
from comex_fast.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def evaluate_on(run: RunFolder, source: str, device: str, module: nn.Module | None) -> Metrics:
    """By the answers that `predict` gives. Images that the run has trained on are left out."""
    classifier, damaged = Classifier(run.path, find_device(device), module), list[str]()
    config, naming = classifier.config, classifier.predictor.naming
    classes = {
        name: images.readable(damaged) for name, images in read_labelled(source, "--on", config.cache_folder).items()
    }
    images = Images.join(list(classes.values()))
    names: list[str | None] = [name for name, own in classes.items() for _ in own.paths]
    rows = np.flatnonzero(~are_trained_on(run, images))
    if not len(rows):
        raise InputError(f"--on {source} holds no readable image that {run} has not trained on")
    if len(rows) < len(images):
        logger.warning("%d images are left out, because the run has trained on them", len(images) - len(rows))
    if damaged:
        logger.warning("%d files are left out, because they cannot be read: %s", len(damaged), some_of(damaged))

    num_base, base_names = naming.num_base, naming.labels[: naming.num_base]
    labels, novel_names = numbered_classes([names[row] for row in rows], base_names)
    place_of, predictor = {label: place for place, label in enumerate(naming.labels)}, classifier.predictor
    batches = list(classifier.features(Path(images.paths[row]) for row in rows))

    def places(reject_unfamiliar: float | None) -> np.ndarray:
        ranked = (own for batch in batches for own in predictor.ranked_answers(batch, 1, 0.0, reject_unfamiliar))
        return np.array([place_of.get(answer.label, -1) for (answer,) in ranked])

    named = named_answers(naming.labels, base_names + novel_names)
    return {
        "unseen": under_own_names(places(None), labels, num_base, named),
        "unseen_matched": under_one_match(places(0), labels, num_base),
        "images": {"base_unlabelled": int((labels < num_base).sum()), "novel_train": int((labels >= num_base).sum())},
        **config.made_by,
    }
