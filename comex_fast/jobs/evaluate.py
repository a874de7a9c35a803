"""`evaluate` and `report`: a finished run, opened again on the images that are there now."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from comex_fast import limits
from comex_fast.config import Config, Execution
from comex_fast.data.images import Images
from comex_fast.data.index import index_files
from comex_fast.data.task import UNKNOWN, Task, Truth
from comex_fast.errors import InputError
from comex_fast.evaluation.metrics import Metrics
from comex_fast.inference.naming import check_renaming
from comex_fast.jobs.given import Given
from comex_fast.jobs.parts import announce, new_model, open_features, read_manifest, read_task
from comex_fast.jobs.results import write_results
from comex_fast.machine.memory import advising_on_memory
from comex_fast.machine.process import Machine, started
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.manifest import Manifest


def evaluate(run: RunFolder, settings: dict[str, Any], given: Given = Given()) -> Metrics:
    stored = run.read_config()
    run.check_finished()
    # How the run trained says nothing about this machine.
    fresh = vars(Execution(compile=False, cuda_graph=False, report=False, cache_dir=stored.execution.cache_dir))
    if run.read_config(requested=True).data.num_novel_classes == "auto":  # A benchmark then reads all its classes.
        fresh["num_novel_classes"] = "auto"
    config = stored.with_settings(**fresh | settings)
    limits.check(config)
    run.check_settings(config)
    with started(config.execution) as machine, advising_on_memory(config):
        return score_again(run, config, machine, given, allow_changes=bool(config.data.labelled))


def score_again(run: RunFolder, requested: Config, machine: Machine, given: Given, *, allow_changes: bool) -> Metrics:
    """With `allow_changes`, photos may have been added, edited or removed since the run trained."""
    manifest, trained_names = read_manifest(run, requested, machine, given), run.read_description()["base_classes"]
    assert manifest is not None
    task, truth = read_task(requested, machine, given, manifest.left_out)
    task, truth = _in_class_order(task, truth, manifest.class_places(trained_names, task))
    announce(machine)

    with run.locked(machine.world.is_first):
        added = _added_photos(run, requested)
        is_added = np.isin(task.images.digests[task.novel], np.setdiff1d(added.digests, manifest.digests))
        now, notes = Manifest.of(replace(task, novel=task.novel[~is_added])), []
        if not allow_changes:
            run.check_images(manifest, now, in_order=False)
        elif not manifest.trains_like(now, in_order=False):
            if (manifest.pile_places(task.images.digests[task.novel]) < 0).all():
                raise InputError(f"none of the unlabelled images is one of {run}'s: {manifest.changes(now)}")
            notes.append(f"The model was trained before these images changed: {manifest.changes(now)}")
            truth = _without_trained_images(truth, task, manifest)
        task, truth = _with_photos(task, truth, added)

        base, novel = run.read_config().data.classes
        config = requested.with_settings(num_base_classes=base, num_novel_classes=novel)
        model = new_model(config, machine, copy.deepcopy(given.encoder))
        run.load_model(model)
        check_renaming(run.names, trained_names, task.base_names, run.count_clusters())
        if machine.world.is_first and not run.manifest.exists():
            run.write_manifest(manifest)
        if machine.world.is_first and task.base_names != trained_names:
            run.rename_classes(task.base_names)
        features = open_features(task.images, model.encoder, config, machine)
        return write_results(run, config, model, task, truth, manifest, features, machine.world, notes)


def _added_photos(run: RunFolder, config: Config) -> Images:
    """Those that `refine --add` took in, and that can still be read."""
    pile = run.read_pile()
    return index_files(pile.take(pile.is_added).paths if pile else [], config.cache_folder).readable([])


def _with_photos(task: Task, truth: Truth, photos: Images) -> tuple[Task, Truth]:
    """With those of `photos` in the pile that the task does not have already."""
    own = set(task.images.paths) if len(photos) else ()
    photos = photos.take(np.flatnonzero([path not in own for path in photos.paths]))
    if not len(photos):
        return task, truth
    novel = np.append(task.novel, len(task.images) + np.arange(len(photos)))
    return (
        replace(task, images=Images.join([task.images, photos]), novel=novel),
        replace(truth, novel_labels=np.append(truth.novel_labels, np.full(len(photos), UNKNOWN))),
    )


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
