"""`train`: pretraining, a survey, k-means, discovery and evaluation. A stage is skipped once its file exists."""

import logging
from contextlib import nullcontext

import torch

from comex_fast.config import Config
from comex_fast.errors import import_extra
from comex_fast.evaluation.metrics import Metrics, kmeans_clusters
from comex_fast.jobs.evaluate import write_results
from comex_fast.jobs.fitting import calibrate, fit_whitening, start_from_graph, take_survey
from comex_fast.runs.folder import RunFolder, write_tensors
from comex_fast.training.loop import fit
from comex_fast.training.phases import Phase
from comex_fast.training.pretrained import load_pretrained
from comex_fast.training.setup import Setup, set_up

logger = logging.getLogger(__name__)


def train(config: Config, *, only_pretrain: bool = False) -> Metrics:
    run = RunFolder(config.run_folder)
    run.check_settings(config)
    for module in ("tensorboard", "wandb"):
        if getattr(config.execution, module):
            import_extra(module, module)

    with set_up(config) as (setup, truth), run.locked() if setup.world.is_first else nullcontext():
        _prepare(setup, run, config)
        if run.model.exists():
            if survey := run.read_survey():
                setup.adopt(survey)
            run.load_model(setup.model)
        else:
            _pretrain(setup, run)
            if only_pretrain:
                return {}
            if config.surveys:
                _survey(setup, run)
                _describe(setup, run, config)
            _discover(setup, run)
        return write_results(setup, truth, run)


def _prepare(setup: Setup, run: RunFolder, requested: Config) -> None:
    """Every check that can refuse the run. Only after them does the folder get its config.json."""
    run.check_settings(requested)  # Again, now that no other process can be writing them.
    run.check_data(setup.task.fingerprint())
    phases = setup.phases()
    if run.model.exists():
        return
    model = setup.model  # Building it is what refuses an encoder.
    if requested.architecture.pretrained:
        load_pretrained(model, requested.architecture.pretrained)
    for phase in phases[: 1 if requested.surveys else 2]:  # A survey changes discovery's shapes.
        setup.check_kernels(phase)
    setup.choose_encoder_kernels(phases[1])
    _describe(setup, run, requested)
    if setup.world.is_first:
        task = setup.task
        logger.info("%d labelled and %d unlabelled images; writing to %s", len(task.base), len(task.novel), run.path)


def _describe(setup: Setup, run: RunFolder, requested: Config) -> None:
    task, world = setup.task, setup.world
    world.barrier()
    if world.is_first:
        kernels = {"replaced_kernels": list(setup.replaced_kernels), "kernel_milliseconds": setup.kernel_times}
        used = setup.runtime.describe() | {"processes": world.size} | kernels
        run.describe(requested, setup.config, **used, base_classes=task.base_names, data_fingerprint=task.fingerprint())


def _pretrain(setup: Setup, run: RunFolder) -> None:
    phase = setup.phases()[0]
    fit_whitening(setup)
    if all(setup.world.gather(run.pretrained.exists())):
        run.load_pretraining(setup.model)
        return
    if phase.epochs:
        fit(phase, setup.step(phase), setup.feed, run, setup.config, setup.world)
    if setup.world.is_first:
        write_tensors(run.pretrained, setup.model.pretrained_state())


def _survey(setup: Setup, run: RunFolder) -> None:
    # Every rank goes on with the first one's.
    survey = setup.world.gather(run.read_survey())[0] or setup.world.gather(take_survey(setup))[0]
    setup.adopt(survey)
    setup.check_kernels(setup.phases()[1])
    if setup.world.is_first:
        run.write_survey(survey)
        recognised = len(setup.task.novel) - len(setup.discovery_task.novel)
        logger.info("%d novel classes; %d unlabelled images belong to known ones", survey.novel_classes, recognised)


def _discover(setup: Setup, run: RunFolder) -> None:
    config, model, feed, world, phase = setup.config, setup.model, setup.feed, setup.world, setup.phases()[1]
    clusters = config.data.classes.novel
    if world.is_first:
        _warn_of_small_batches(phase, clusters)
    feed.keep(phase.sampler.task.novel)
    if not all(world.gather(run.kmeans.exists())):
        features = feed.features(setup.task.novel).numpy()
        if world.is_first:
            baseline = kmeans_clusters(features, clusters, config.schedule.seed)
            write_tensors(run.kmeans, {"clusters": torch.from_numpy(baseline)})
        world.barrier()
    start_from_graph(setup)
    if phase.epochs:
        model.head_losses.copy_(fit(phase, setup.step(phase), feed, run, config, world))
    calibrate(setup)
    if world.is_first:
        write_tensors(run.model, model.state_dict())


def _warn_of_small_batches(phase: Phase, clusters: int) -> None:
    if phase.sampler.novel_rows < clusters:
        logger.warning(
            "A batch has %d novel rows for %d clusters, so its pseudo-labels will be vague; raise --batch-size",
            *(phase.sampler.novel_rows, clusters),
        )
