"""`train`: features, any training, the labels, one classifier, and the results. A finished stage is skipped."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from comex_fast.config import Config
from comex_fast.data.images import Named
from comex_fast.data.task import Task, Truth
from comex_fast.discovery.survey import Survey
from comex_fast.encoders.last_block import LastBlock
from comex_fast.errors import InputError, import_extra
from comex_fast.evaluation.metrics import Metrics, kmeans_clusters
from comex_fast.jobs import fitting
from comex_fast.jobs.costs import costing, enter_phase, enter_stored_features
from comex_fast.jobs.evaluate import score_again
from comex_fast.jobs.gathering import gather
from comex_fast.jobs.guard import tuning_helps
from comex_fast.jobs.opening import announce, new_model, open_feed, read_manifest, read_task
from comex_fast.jobs.planning import planned_model
from comex_fast.jobs.python_inputs import PythonInputs
from comex_fast.jobs.results import write_results
from comex_fast.jobs.trained_images import packing_of
from comex_fast.limits import FROM_SCRATCH_NAMES
from comex_fast.machine.memory import advising_on_memory
from comex_fast.machine.process import Machine, started
from comex_fast.machine.runtime import unusable_card
from comex_fast.method.model import Model, ModelWithHeads
from comex_fast.runs.folder import RunFolder, read_survey, write_survey, write_tensors
from comex_fast.runs.manifest import Manifest
from comex_fast.runs.pretraining import SeenLabels, check_pretraining
from comex_fast.runs.resuming import as_begun, as_planned, check_settings
from comex_fast.training.feeds import Feed
from comex_fast.training.kernel_choice import KernelChoice, choose_encoder_kernels, choose_objective_kernels
from comex_fast.training.phases import Phase, plan_discovery, plan_pretraining
from comex_fast.training.pretrained import load_pretrained
from comex_fast.training.step_memory import check_encoder_step
from comex_fast.training.trainer import Trainer
from comex_fast.unused_settings import unused_settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    """What stays the same through all the stages."""

    run: RunFolder
    requested: Config
    task: Task
    machine: Machine
    given: PythonInputs

    def describe(self, config: Config, kernels: KernelChoice) -> None:
        runtime, world = self.machine
        world.barrier()
        if world.is_first:
            self.run.describe(
                self.requested,
                config,
                **runtime.describe(),
                processes=world.size,
                replaced_kernels=kernels.replaced_anywhere,
                **self.given.fingerprints(),
                packing=packing_of(self.task.images.pack),
                base_classes=self.task.base_names,
                data_fingerprint=self.task.fingerprint(),
            )


def train(
    requested: Config, given: PythonInputs = PythonInputs(), *, only_pretrain: bool = False, warns: bool = True
) -> Metrics:
    """`warns` names the settings that have no effect."""
    run = RunFolder(requested.run_folder)
    unused, requested = unused_settings(requested) if warns else {}, as_begun(run, requested)
    _check_request(run, requested, given)
    _check_card(requested)
    with started(requested.execution) as machine, advising_on_memory(requested):
        world = machine.world
        for warning in unused.values() if world.is_first else ():
            logger.warning("%s", warning)
        if world.gather(run.model.exists())[0]:
            return score_again(run, requested, machine, given, allow_changes=False)
        begun_with = read_manifest(run, requested, machine, given)
        left_out = begun_with.left_out if begun_with else frozenset()
        job, truth = _read_job(run, requested, machine, given, left_out, begun_with)
        announce(machine)

        with run.locked(world.is_first):
            _check_request(run, job.requested, given)  # Again, now that no other process can be writing the folder.
            if begun := run.read_manifest() or begun_with:
                run.check_images(begun, Manifest.of(job.task))
            config, model, kernels = _prepare(job, is_new=begun_with is None)
            feed, seconds = _open_feed(job, model, config)
            # Only decoding shows some faults, and nothing may be fitted to a file that gives no picture.
            while not begun_with and (unreadable := _unreadable(job.task, feed)):
                left_out |= unreadable
                job, truth = _read_job(run, requested, machine, given, left_out, None)
                config, model, kernels = _prepare(job, is_new=True)
                feed, more_seconds = _open_feed(job, model, config)
                seconds += more_seconds

            # Every check that can refuse the run has passed, and only now does the folder become a run's.
            requested, task, survey = job.requested, job.task, None
            manifest = begun_with or Manifest.of(task, left_out)
            job.describe(config, kernels)
            if world.is_first:
                run.write_manifest(manifest)
                logger.info("%d labelled and %d unlabelled images; writing to %s", len(task.base), len(task.novel), run)
            _fit_to_feed(job, model, config, feed, seconds)

            if isinstance(model, ModelWithHeads):
                trainer = Trainer(config, machine, model, feed, kernels, given.extensions)
                _pretrain(job, trainer)
                if only_pretrain:
                    return {}
                is_guarded = config.architecture.token_views and config.architecture.guard and not config.has_heads
                if is_guarded and not tuning_helps(trainer, task, requested, run):
                    config = config.with_defaults(token_views=0, frozen_views=1)  # From here on it is a frozen run.
                    model = model.without_heads(config)
                    feed, seconds = _open_feed(job, model, config)
                    _fit_to_feed(job, model, config, feed, seconds)
                else:
                    trainer, survey = _discover(job, trainer)
                    config, model, kernels = trainer.config, trainer.model, trainer.kernels
            if not config.has_heads:
                survey = _survey(job, feed, run.survey)
                config = config.with_defaults(num_novel_classes=max(1, survey.novel_classes))
                model = model.without_heads(config)
                job.describe(config, kernels)
                fitting.fit_whitening(model, feed, task)
            with costing("calibration", run, world):
                fitting.fit_classifier(model, config, feed, task, survey)
            if world.is_first:
                write_tensors(run.model, model.state_dict())
            gathered = gather(run, config, model, task, truth, manifest, feed)
            return write_results(run, config, model, gathered) if world.is_first else {}


def _check_request(run: RunFolder, requested: Config, given: PythonInputs) -> None:
    check_settings(run, requested)
    if run.config.exists():
        given.check_same_code(run.read_description(), run)
    for module in ("tensorboard", "wandb"):
        if getattr(requested.execution, module):
            import_extra(module, module)


def _check_card(config: Config) -> None:
    """A CPU needs weeks for what a card does in hours, so a long run starts there only when it is asked to."""
    if config.execution.device != "auto" or not (fault := unusable_card()):
        return
    if config.trains_on_images and not config.preprocessing.is_small:
        raise InputError(f"{fault}. --device cpu trains without it")
    logger.warning("%s. This run takes the CPU", fault)


def _read_job(
    run: RunFolder,
    requested: Config,
    machine: Machine,
    given: PythonInputs,
    left_out: frozenset[Named],
    begun_with: Manifest | None,
) -> tuple[_Job, Truth]:
    task, truth = read_task(requested, machine, given, left_out, begun_with.digests if begun_with else None)
    if requested.data.base_classes and requested.data.num_novel_classes != "auto" and not requested.data.labelled:
        requested = requested.with_defaults(num_novel_classes=len(truth.novel_names))
    return _Job(run, requested, task, machine, given), truth


def _prepare(job: _Job, is_new: bool) -> tuple[Config, Model, KernelChoice]:
    task, machine, ranks = job.task, job.machine, job.machine.world.size
    if is_new:
        config, model = planned_model(job.requested, task, machine, job.given.encoder)
    else:
        config = as_planned(job.run, job.requested).with_defaults(num_base_classes=len(task.base_names))
        model = new_model(config, machine, job.given.encoder)
    config = config.with_defaults(encoder_revision=model.encoder.revision)
    if not isinstance(model, ModelWithHeads):
        return config, model, KernelChoice()
    if config.architecture.pretrained:
        load_pretrained(model, config.architecture.pretrained)
    if config.architecture.pretrained and is_new:
        check_pretraining(config.architecture.pretrained, task, config.data.labelled_share)
    pretraining, discovery = plan_pretraining(task, config, ranks), plan_discovery(task, config, ranks)
    if config.architecture.token_views:
        LastBlock(model.encoder, config.architecture.encoder)  # It refuses an encoder of another kind.
    if config.trains_on_images:
        check_encoder_step(model, discovery, machine, config.architecture.encoder in FROM_SCRATCH_NAMES)
    kernels = choose_encoder_kernels(model, [pretraining, discovery], config, machine)
    kernels |= choose_objective_kernels(model, pretraining, config, machine)
    if not config.surveys:  # A survey changes discovery's shapes, so those are checked after it.
        kernels |= choose_objective_kernels(model, discovery, config, machine)
    return config, model, kernels


def _open_feed(job: _Job, model: Model, config: Config) -> tuple[Feed, float]:
    """And the seconds that it took."""
    began = time.perf_counter()
    return open_feed(job.task, model, config, job.machine), time.perf_counter() - began


def _unreadable(task: Task, feed: Feed) -> frozenset[Named]:
    trained = {*task.base.tolist(), *task.novel.tolist()} if feed.damaged else set()
    return frozenset(map(task.images.named, feed.damaged & trained))


def _fit_to_feed(job: _Job, model: Model, config: Config, feed: Feed, seconds: float) -> None:
    world = job.machine.world
    if not config.trains_on_images and world.is_first:
        enter_stored_features(feed.trainable(job.task), model, config, job.run, seconds)
    with costing("whitening", job.run, world):
        fitting.fit_whitening(model, feed, job.task)
        fitting.fit_patch_whitening(model, config, feed, job.task)


def _pretrain(job: _Job, trainer: Trainer) -> None:
    run, world = job.run, job.machine.world
    phase = plan_pretraining(trainer.feed.trainable(job.task), trainer.config, world.size)
    enter_phase(phase, trainer, run)
    if all(world.gather(run.pretrained.exists())):
        run.load_pretraining(trainer.model)
        return
    if phase.epochs:
        trainer.fit(phase, run)
    if world.is_first:
        write_tensors(run.pretrained, trainer.model.pretrained_state(), SeenLabels.of_run(run).as_metadata())


def _survey(job: _Job, feed: Feed, file: Path) -> Survey:
    """Every rank goes on with the first one's."""
    task, world = job.task, job.machine.world
    if (survey := world.gather(read_survey(file))[0]) is None:
        with costing(file.stem.replace("-", " "), job.run, world):
            survey = world.gather(fitting.take_survey(feed, task, job.requested))[0]
    if world.is_first:
        write_survey(file, survey)
        recognised = len(task.with_labels(survey.labels).base) - len(task.base)
        logger.info("%d novel classes; %d unlabelled images belong to known ones", survey.novel_classes, recognised)
    return survey


def _discover(job: _Job, trainer: Trainer) -> tuple[Trainer, Survey | None]:
    """The trainer with the finished model, and any survey that told it which images are novel."""
    run, task, world, feed, survey = job.run, job.task, job.machine.world, trainer.feed, None
    if trainer.config.surveys:
        survey = _survey(job, feed, run.survey if trainer.config.has_heads else run.first_survey)
        trainer = fitting.with_survey(trainer, task, survey)
        job.describe(trainer.config, trainer.kernels)
    config = trainer.config
    phase = trainer.plan_discovery(task, survey)
    if world.is_first:
        _warn_of_idle_parts(phase, config)
    feed.keep(phase.sampler.task.novel)
    if not config.architecture.frozen_views and not all(world.gather(run.kmeans.exists())):
        features = feed.features(task.novel).numpy()
        if world.is_first:
            baseline = kmeans_clusters(features, config.data.classes.novel, config.schedule.seed)
            write_tensors(run.kmeans, {"clusters": torch.from_numpy(baseline)})
        world.barrier()

    with costing("graph start", run, world):
        fitting.start_from_graph(trainer, task if survey is None else task.with_labels(survey.labels), survey)
    enter_phase(phase, trainer, run)
    if phase.epochs:
        trainer.model.head_losses.copy_(trainer.fit(phase, run))
    return trainer, survey


def _warn_of_idle_parts(phase: Phase, config: Config) -> None:
    rows, clusters, queue_size = phase.sampler.novel_rows, config.data.classes.novel, config.objective.queue_size
    if rows < clusters and not phase.target_epochs and config.method != "simgcd":
        advice = "so its pseudo-labels will be vague; raise --batch-size"
        logger.warning("A batch has %d novel rows for %d clusters, %s", rows, clusters, advice)
    if 0 < rows * phase.steps < queue_size and not phase.target_epochs:
        advice = "so it is never full and never used; lower --queue-size"
        logger.warning("Discovery gives the queue %d of its %d rows, %s", rows * phase.steps, queue_size, advice)
