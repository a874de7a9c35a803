"""`train`: pretraining, a survey, k-means, discovery and evaluation. A stage is skipped once its file exists."""

import logging
import time

import torch

from comex_fast.config import Config
from comex_fast.data.task import Task
from comex_fast.discovery.survey import Survey
from comex_fast.errors import InputError, import_extra
from comex_fast.evaluation.metrics import Metrics, kmeans_clusters
from comex_fast.jobs.costs import costing, enter_phase, enter_stored_features
from comex_fast.jobs.evaluate import score_again
from comex_fast.jobs.fitting import (
    calibrate,
    fit_familiarity,
    fit_patch_whitening,
    fit_whitening,
    start_from_graph,
    take_survey,
    with_survey,
)
from comex_fast.jobs.given import Given
from comex_fast.jobs.parts import announce, new_model, open_feed, read_manifest, read_task
from comex_fast.jobs.results import write_results
from comex_fast.machine.memory import advising_on_memory
from comex_fast.machine.process import Machine, started
from comex_fast.method.model import Model
from comex_fast.presets import as_begun
from comex_fast.runs.folder import RunFolder, write_tensors
from comex_fast.runs.manifest import Manifest
from comex_fast.training.kernel_choice import KernelChoice, choose_encoder_kernels, choose_objective_kernels
from comex_fast.training.phases import Phase, plan_discovery, plan_pretraining
from comex_fast.training.pretrained import load_pretrained
from comex_fast.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(requested: Config, given: Given = Given(), *, only_pretrain: bool = False) -> Metrics:
    run = RunFolder(requested.run_folder)
    if run.config.is_file():
        requested = as_begun(requested, run.read_config())
    _check_request(run, requested, given)
    with started(requested.execution) as machine, advising_on_memory(requested):
        world = machine.world
        if world.gather(run.model.exists())[0]:
            return score_again(run, requested, machine, given, allow_changes=False)
        begun_with = read_manifest(run, requested, machine, given)
        task, truth = read_task(requested, machine, given, begun_with.left_out if begun_with else ())
        manifest = begun_with or Manifest.of(task)
        config = requested.with_settings(num_base_classes=len(task.base_names))
        announce(machine)

        with run.locked(world.is_first):
            _check_request(run, requested, given)  # Again, now that no other process can be writing the folder.
            run.check_images(run.read_manifest() or manifest, Manifest.of(task))
            model = new_model(config, machine, given.encoder)
            if config.architecture.pretrained:
                load_pretrained(model, config.architecture.pretrained)
            kernels = _choose_kernels(model, task, config, machine)
            # Every check that can refuse the run has passed, and only now does the folder become a run's.
            _describe(run, requested, config, task, kernels, machine, given)
            if world.is_first:
                run.write_manifest(manifest)
                logger.info("%d labelled and %d unlabelled images; writing to %s", len(task.base), len(task.novel), run)

            began = time.perf_counter()
            feed = open_feed(task, model, config, machine)
            trainer = Trainer(config, machine, model, feed, kernels, given.extra_loss)
            enter_stored_features(task, trainer, run, time.perf_counter() - began)
            _pretrain(trainer, task, run)
            if only_pretrain:
                return {}
            survey = None
            if config.surveys:
                survey = _survey(trainer, task, run)
                trainer = with_survey(trainer, task, survey)
                _describe(run, requested, trainer.config, task, trainer.kernels, machine, given)
            _discover(trainer, task, survey, run)
            return write_results(run, trainer.config, trainer.model, task, truth, manifest, feed, world)


def _check_request(run: RunFolder, requested: Config, given: Given) -> None:
    run.check_settings(requested)
    if run.config.exists() and run.read_description().get("extra_loss", False) != (given.extra_loss is not None):
        had = "without" if given.extra_loss else "with"
        raise InputError(f"{run} holds a run {had} an extra loss. Choose another --out")
    for module in ("tensorboard", "wandb"):
        if getattr(requested.execution, module):
            import_extra(module, module)


def _choose_kernels(model: Model, task: Task, config: Config, machine: Machine) -> KernelChoice:
    ranks = machine.world.size
    kernels = choose_objective_kernels(model, plan_pretraining(task, config, ranks), config, machine)
    discovery = plan_discovery(task, config, ranks)
    if not config.surveys:  # A survey changes discovery's shapes, so those are checked after it.
        kernels |= choose_objective_kernels(model, discovery, config, machine)
    return kernels | choose_encoder_kernels(model, discovery, config, machine)


def _describe(
    run: RunFolder, requested: Config, config: Config, task: Task, kernels: KernelChoice, machine: Machine, given: Given
) -> None:
    runtime, world = machine
    world.barrier()
    if world.is_first:
        run.describe(
            requested,
            config,
            **runtime.describe(),
            processes=world.size,
            replaced_kernels=list(kernels.replaced),
            kernel_milliseconds=kernels.milliseconds,
            extra_loss=given.extra_loss is not None,
            base_classes=task.base_names,
            data_fingerprint=task.fingerprint(),
        )


def _pretrain(trainer: Trainer, task: Task, run: RunFolder) -> None:
    model, world = trainer.model, trainer.machine.world
    with costing("whitening", trainer, run):
        fit_whitening(model, trainer.feed, task)
        fit_patch_whitening(trainer, task)
    phase = plan_pretraining(task, trainer.config, world.size)
    enter_phase(phase, trainer, run)
    if all(world.gather(run.pretrained.exists())):
        run.load_pretraining(model)
        return
    if phase.epochs:
        trainer.fit(phase, run)
    if world.is_first:
        write_tensors(run.pretrained, model.pretrained_state())


def _survey(trainer: Trainer, task: Task, run: RunFolder) -> Survey:
    """Every rank goes on with the first one's."""
    world = trainer.machine.world
    if (survey := world.gather(run.read_survey())[0]) is None:
        with costing("survey", trainer, run):
            survey = world.gather(take_survey(trainer, task))[0]
    if world.is_first:
        run.write_survey(survey)
        recognised = len(task.with_labels(survey.labels).base) - len(task.base)
        logger.info("%d novel classes; %d unlabelled images belong to known ones", survey.novel_classes, recognised)
    return survey


def _discover(trainer: Trainer, task: Task, survey: Survey | None, run: RunFolder) -> None:
    config, model, feed, world = trainer.config, trainer.model, trainer.feed, trainer.machine.world
    phase, clusters = plan_discovery(task, config, world.size, survey), config.data.classes.novel
    if world.is_first:
        _warn_of_small_batches(phase, clusters)
    feed.keep(phase.sampler.task.novel)
    if not all(world.gather(run.kmeans.exists())):
        features = feed.features(task.novel).numpy()
        if world.is_first:
            baseline = kmeans_clusters(features, clusters, config.schedule.seed)
            write_tensors(run.kmeans, {"clusters": torch.from_numpy(baseline)})
        world.barrier()

    surveyed = task if survey is None else task.with_labels(survey.labels)
    with costing("graph start", trainer, run):
        start_from_graph(trainer, surveyed, survey)
    enter_phase(phase, trainer, run)
    if phase.epochs:
        model.head_losses.copy_(trainer.fit(phase, run))
    with costing("calibration", trainer, run):
        calibrate(trainer, surveyed, survey)
        familiarity = survey and fit_familiarity(trainer, task, survey)
    if world.is_first:
        if familiarity:
            write_tensors(run.familiarity, familiarity.state_dict())
        write_tensors(run.model, model.state_dict())


def _warn_of_small_batches(phase: Phase, clusters: int) -> None:
    if phase.sampler.novel_rows < clusters:
        logger.warning(
            "A batch has %d novel rows for %d clusters, so its pseudo-labels will be vague; raise --batch-size",
            *(phase.sampler.novel_rows, clusters),
        )
