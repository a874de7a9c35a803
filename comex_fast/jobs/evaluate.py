"""`evaluate` and `report`: a finished run, opened again on the images that are there now."""

import copy
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from comex_fast.config import Config
from comex_fast.data.task import Task, Truth
from comex_fast.errors import InputError
from comex_fast.evaluation.metrics import Metrics
from comex_fast.inference.naming import Classes
from comex_fast.jobs.gathering import gather, gather_stored
from comex_fast.jobs.opening import announce, open_features, read_manifest, read_task, trained_model
from comex_fast.jobs.python_inputs import PythonInputs
from comex_fast.jobs.results import write_results
from comex_fast.machine.memory import advising_on_memory
from comex_fast.machine.process import Machine, started
from comex_fast.review.reviewing import Review
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.manifest import Manifest
from comex_fast.runs.resuming import as_planned, check_settings
from comex_fast.settings import checks
from comex_fast.settings.groups import DATASET, LOCATIONS, Execution

logger = logging.getLogger(__name__)


def evaluate(run: RunFolder, settings: dict[str, Any], inputs: PythonInputs = PythonInputs()) -> Metrics:
    stored = run.read_config()
    run.check_finished()
    # How the run trained says nothing about this machine.
    fresh = vars(Execution(compile=False, cuda_graph=False, report=False, cache_dir=stored.execution.cache_dir))
    if run.read_config(requested=True).data.num_novel_classes == "auto":  # A benchmark then reads all its classes.
        fresh["num_novel_classes"] = "auto"
    config = stored.with_settings(**fresh | settings)
    checks.check(config)
    check_settings(run, config)
    if run.pile.exists() and (away := _places_away(stored, settings)):
        logger.warning("%s is not there, so the results come from the stored features", " and ".join(away))
        return _from_stored_pile(run, config)
    with started(config.execution) as machine, advising_on_memory(config):
        return score_again(run, config, machine, inputs, allow_changes=bool(config.data.labelled))


def score_again(
    run: RunFolder, requested: Config, machine: Machine, inputs: PythonInputs, *, allow_changes: bool
) -> Metrics:
    """With `allow_changes`, photos may have been added, edited or removed since the run trained."""
    manifest, trained_names = read_manifest(run, requested, machine, inputs), run.read_description()["base_classes"]
    assert manifest is not None
    task, truth = read_task(requested, machine, inputs, manifest.left_out, manifest.digests)
    task, truth = _in_class_order(task, truth, manifest.class_places(trained_names, task))
    announce(machine)

    with run.locked(is_first := machine.world.is_first):
        added = run.read_added() or run.read_pile()
        added_digests = np.setdiff1d(added.digests[added.is_added] if added else [], manifest.digests)
        now = Manifest.of(replace(task, novel=task.novel[~np.isin(task.images.digests[task.novel], added_digests)]))
        notes = []
        if not allow_changes:
            run.check_images(manifest, now, in_order=False)
        elif not manifest.trains_like(now, in_order=False):
            if (manifest.pile_places(task.images.digests[task.novel]) < 0).all():
                raise InputError(f"none of the unlabelled images is one of {run}'s: {manifest.changes(now)}")
            notes.append(f"The model was trained before these images changed: {manifest.changes(now)}")
            truth = _without_trained_images(truth, task, manifest)

        config = _as_resolved(run, requested)
        model = trained_model(run, config, machine, copy.deepcopy(inputs.encoder))
        if is_first and task.base_names != trained_names:
            _rename_classes(run, Classes(trained_names, run.count_clusters()), task.base_names)
        if is_first and not run.manifest.exists():
            run.write_manifest(manifest)
        source = open_features(task.images, model.encoder, config, machine)
        gathered = replace(gather(run, config, model, task, truth, manifest, source), notes=notes)
        if not is_first:
            return {}
        metrics = write_results(run, config, model, gathered)
        run.move_images(config.with_settings(truth=config.data.truth if run.read_config().data.truth else None))
        return metrics


def _as_resolved(run: RunFolder, requested: Config) -> Config:
    stored = run.read_config()
    (base, novel), revision = stored.data.classes, stored.architecture.encoder_revision
    planned = as_planned(run, requested)
    return planned.with_settings(num_base_classes=base, num_novel_classes=novel, encoder_revision=revision)


def _places_away(stored: Config, settings: dict[str, Any]) -> list[str]:
    """The run's own folders that are gone, unless the caller says where any is now."""
    places = set() if settings.keys() & LOCATIONS else {getattr(stored.data, name) for name in LOCATIONS}
    return sorted(place for place in places - {None, DATASET} if not Path(place).exists())


def _from_stored_pile(run: RunFolder, requested: Config) -> Metrics:
    with run.locked():
        pile = run.read_pile()
        assert pile is not None
        model = run.read_model_without_encoder(pile.features.shape[1])
        return write_results(run, _as_resolved(run, requested), model, gather_stored(run, pile))


def _rename_classes(run: RunFolder, classes: Classes, names: list[str]) -> None:
    classes.check_renaming(run, names)
    if run.pile.exists():
        Review(run).sorting()  # Edits to the files still mean the old names.
    run.rename_classes(names)


def _in_class_order(task: Task, truth: Truth, places: np.ndarray) -> tuple[Task, Truth]:
    """With each base class under the number that the model gives it. Renaming a folder may have changed the order."""

    def renumbered(labels: np.ndarray) -> np.ndarray:
        is_base = (labels >= 0) & (labels < len(places))
        return np.where(is_base, places[labels * is_base], labels)

    names = [task.base_names[row] for row in places.argsort()]
    return (
        replace(task, base_labels=renumbered(task.base_labels), base_names=names),
        replace(truth, novel_labels=renumbered(truth.novel_labels), test_labels=renumbered(truth.test_labels)),
    )


def _without_trained_images(truth: Truth, task: Task, manifest: Manifest) -> Truth:
    """Adding a labelled photo changes which are held out, and one that was trained on is no test."""
    is_unseen = ~np.isin(task.images.digests[truth.test], manifest.digests[manifest.roles >= 0])
    return replace(truth, test=truth.test[is_unseen], test_labels=truth.test_labels[is_unseen])
