"""`train`: features, any training, the labels, one classifier, and the results. A finished stage is skipped."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from comex_fast.config import Config
from comex_fast.data import pack_advice
from comex_fast.data.images import Named
from comex_fast.data.task import Task, Truth
from comex_fast.discovery.survey import Survey
from comex_fast.encoders.last_block import LastBlock
from comex_fast.errors import InputError, import_extra
from comex_fast.evaluation.kmeans import kmeans_clusters
from comex_fast.evaluation.metrics import Metrics, matched
from comex_fast.evaluation.protocols import ProtocolAnswers
from comex_fast.jobs import fitting
from comex_fast.jobs.costs import costing, enter_phase, enter_stored_features
from comex_fast.jobs.evaluate import score_again
from comex_fast.jobs.gathering import gather
from comex_fast.jobs.guard import tuning_helps
from comex_fast.jobs.opening import announce, open_feed, read_manifest, read_task
from comex_fast.jobs.planning import Plan, resolved
from comex_fast.jobs.python_inputs import PythonInputs
from comex_fast.jobs.results import write_results
from comex_fast.jobs.trained_images import packing_of
from comex_fast.machine.memory import advising_on_memory
from comex_fast.machine.process import Machine, started
from comex_fast.machine.runtime import unusable_card
from comex_fast.methods.model import Model, ModelWithHeads
from comex_fast.runs.folder import RunFolder, read_survey, write_survey, write_tensors
from comex_fast.runs.manifest import Manifest
from comex_fast.runs.pretraining import SeenLabels, check_pretraining
from comex_fast.runs.resuming import as_begun, check_settings
from comex_fast.settings.checks import unused_settings
from comex_fast.training import kernel_choice
from comex_fast.training.feeds import Feed
from comex_fast.training.kernel_choice import KernelChoice
from comex_fast.training.phases import plan_pretraining
from comex_fast.training.pretrained import load_pretrained
from comex_fast.training.step_memory import check_encoder_step
from comex_fast.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    """What stays the same through all the stages."""

    run: RunFolder
    requested: Config
    task: Task
    truth: Truth
    machine: Machine
    inputs: PythonInputs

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
                **self.inputs.fingerprints(),
                packing=packing_of(self.task.images.pack),
                base_classes=self.task.base_names,
                data_fingerprint=self.task.fingerprint(),
            )


class _Parts(NamedTuple):
    """What one stage hands to the next. Its settings have the counts that a survey has found."""

    config: Config
    model: Model
    feed: Feed
    kernels: KernelChoice


def train(
    requested: Config, inputs: PythonInputs = PythonInputs(), *, only_pretrain: bool = False, warns: bool = True
) -> Metrics:
    """`warns` names the settings that have no effect."""
    run = RunFolder(requested.run_folder)
    unused, requested = unused_settings(requested) if warns else {}, as_begun(run, requested)
    _check_request(run, requested, inputs)
    _check_card(requested)
    with started(requested.execution) as machine, advising_on_memory(requested):
        world = machine.world
        for warning in unused.values() if world.is_first else ():
            logger.warning("%s", warning)
        if world.gather(run.model.exists())[0]:
            return score_again(run, requested, machine, inputs, allow_changes=False)
        begun_with = read_manifest(run, requested, machine, inputs)
        job = _read_job(run, requested, machine, inputs, begun_with.left_out if begun_with else frozenset(), begun_with)
        with run.locked(world.is_first):
            _check_request(run, job.requested, inputs)  # Again, now that no other process can be writing the folder.
            job, parts, manifest = _begin(job, begun_with)
            survey = None
            if isinstance(model := parts.model, ModelWithHeads):
                trainer = Trainer(
                    parts.config, job.machine, model, parts.feed, parts.kernels, inputs.method, inputs.hooks
                )
                _pretrain(job, trainer)
                if only_pretrain:
                    return {}
                parts, survey = _discover(job, trainer)
            return _finish(job, parts, survey, manifest)


def _begin(job: _Job, begun_with: Manifest | None) -> tuple[_Job, _Parts, Manifest]:
    """Only once every check that can refuse the run has passed does the folder become a run's."""
    run, left_out, seconds = job.run, frozenset[Named](), 0.0
    if begun := run.read_manifest() or begun_with:
        run.check_images(begun, Manifest.of(job.task))
    while True:
        plan = resolved(job.requested, job.task, job.machine, job.inputs, run if begun_with else None)
        choose_kernels = _check(job, plan, is_new=begun_with is None)
        feed, more_seconds = _open_feed(job, plan.model, plan.config)
        seconds, kernels = seconds + more_seconds, choose_kernels()
        # Only decoding shows some faults, and nothing may be fitted to a file that gives no picture.
        if begun_with or not (unreadable := _unreadable(job.task, feed)):
            break
        left_out |= unreadable
        job = _read_job(run, job.requested, job.machine, job.inputs, left_out, None)

    job, task, manifest = replace(job, machine=plan.machine), job.task, begun_with or Manifest.of(job.task, left_out)
    announce(job.machine)
    job.describe(plan.config, kernels)
    if job.machine.world.is_first:
        run.write_manifest(manifest)
        logger.info("%d labelled and %d unlabelled images; writing to %s", len(task.base), len(task.novel), run)
        _advise_on_loading(job, plan)
    _fit_to_feed(job, plan.model, plan.config, feed, seconds)
    return job, _Parts(plan.config, plan.model, feed, kernels), manifest


def _finish(job: _Job, parts: _Parts, survey: Survey | None, manifest: Manifest) -> Metrics:
    run, task, world = job.run, job.task, job.machine.world
    config, model, feed, kernels = parts
    if not config.has_heads:
        survey = _survey(job, feed, run.survey)
        config = config.with_defaults(num_novel_classes=max(1, survey.novel_classes))
        model = model.without_heads(config)
        job.describe(config, kernels)
        fitting.fit_whitening(model, feed, task)
    with costing("calibration", run, world, feed):
        fitting.fit_classifier(model, config, feed, task, survey)
    if world.is_first:
        write_tensors(run.model, model.state_dict())
    gathered = gather(run, config, model, task, job.truth, manifest, feed)
    return write_results(run, config, model, gathered) if world.is_first else {}


def _check_request(run: RunFolder, requested: Config, inputs: PythonInputs) -> None:
    check_settings(run, requested)
    if run.config.exists():
        inputs.check_same_code(run.read_description(), run)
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
    inputs: PythonInputs,
    left_out: frozenset[Named],
    begun_with: Manifest | None,
) -> _Job:
    task, truth = read_task(requested, machine, inputs, left_out, begun_with.digests if begun_with else None)
    if requested.data.base_classes and requested.data.num_novel_classes != "auto" and not requested.data.labelled:
        requested = requested.with_defaults(num_novel_classes=len(truth.novel_names))
    return _Job(run, requested, task, truth, machine, inputs)


def _check(job: _Job, plan: Plan, is_new: bool) -> Callable[[], KernelChoice]:
    """Refuse what cannot train. The kernels' checks go on until their choice is asked for."""
    config, model, phases, machine = plan
    if not isinstance(model, ModelWithHeads):
        return KernelChoice
    if config.architecture.pretrained:
        load_pretrained(model, config.architecture.pretrained)
    if config.architecture.pretrained and is_new:
        check_pretraining(config.architecture.pretrained, job.task, config.data.labelled_share)
    if config.architecture.token_views:
        LastBlock(model.encoder, config.architecture.encoder)  # It refuses an encoder of another kind.
    if config.trains_on_images:
        check_encoder_step(model, phases[1], machine, config.architecture.is_built_in)
    checks = [check for phase in phases for check in kernel_choice.encoder_checks(model, phase, config, machine)]
    for phase in phases[:1] if config.surveys else phases:  # A survey changes discovery's shapes.
        checks += kernel_choice.method_checks(model, phase, config, machine)
    return kernel_choice.begin(checks, config, machine)


def _advise_on_loading(job: _Job, plan: Plan) -> None:
    config, phases = plan.config, [phase for phase in plan.phases if phase.epochs]
    if plan.machine.runtime.device.type == "cuda" and config.trains_on_images and phases:
        flop = phases[0].augmentation.views * plan.model.encoder.image_flop(trains=True)
        if advice := pack_advice.advice(job.task.images, config.preprocessing.image_size, flop, config.data.data_dir):
            logger.warning("%s", advice)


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
    with costing("whitening", job.run, world, feed):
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
        with costing(file.stem.replace("-", " "), job.run, world, feed):
            survey = world.gather(fitting.take_survey(feed, task, job.requested))[0]
    if world.is_first:
        write_survey(file, survey)
        recognised = len(task.with_labels(survey.labels).base) - len(task.base)
        logger.info("%d novel classes; %d unlabelled images belong to known ones", survey.novel_classes, recognised)
    return survey


def _discover(job: _Job, trainer: Trainer) -> tuple[_Parts, Survey | None]:
    """The trained parts, and any survey that said which images are novel."""
    run, task, world, feed, survey = job.run, job.task, job.machine.world, trainer.feed, None
    config = trainer.config
    is_guarded = config.architecture.token_views and config.architecture.guard and not config.has_heads
    if is_guarded and not tuning_helps(trainer, task, job.requested, run):
        config = config.with_defaults(token_views=0, frozen_views=1)  # From here on it is a frozen run.
        model = trainer.model.without_heads(config)
        feed, seconds = _open_feed(job, model, config)
        _fit_to_feed(job, model, config, feed, seconds)
        return _Parts(config, model, feed, trainer.kernels), None
    if trainer.config.surveys:
        survey = _survey(job, feed, run.survey if trainer.config.has_heads else run.first_survey)
        trainer = fitting.with_survey(trainer, task, survey)
        job.describe(trainer.config, trainer.kernels)
    config = trainer.config
    phase = trainer.plan_discovery(task, survey)
    feed.keep(phase.sampler.task.novel)
    if not config.architecture.frozen_views and not all(world.gather(run.kmeans.exists())):
        features = feed.on_device(task.novel, trainer.model.device)
        if world.is_first:
            baseline = kmeans_clusters(features, config.data.classes.novel, config.schedule.seed)
            write_tensors(run.kmeans, {"clusters": torch.from_numpy(baseline)})
        world.barrier()

    with costing("graph start", run, world, feed):
        fitting.start_from_graph(trainer, task if survey is None else task.with_labels(survey.labels), survey)
    enter_phase(phase, trainer, run)
    if phase.epochs:
        trainer.model.head_losses.copy_(trainer.fit(phase, run, _scorer(job, trainer)))
    return _Parts(config, trainer.model, feed, trainer.kernels), survey


def _scorer(job: _Job, trainer: Trainer) -> Callable[[int], dict[str, float]] | None:
    """A head's task-aware accuracy on the novel training images. Only the log gets it."""
    labels, config = job.truth.novel_labels, trainer.config
    if not config.execution.score_rounds:
        return None
    if not (is_novel := labels >= len(job.task.base_names)).any():
        logger.warning("--score-rounds has no effect, because no unlabelled image is known to be novel; add --truth")
        return None

    def score(head: int) -> dict[str, float]:
        features = trainer.feed.on_device(job.task.novel[is_novel], trainer.model.device)
        clusters = ProtocolAnswers.of(trainer.model, features, config).as_novel[head]
        return {"accuracy": 100 * matched(clusters, labels[is_novel]) / len(clusters)}

    return score
