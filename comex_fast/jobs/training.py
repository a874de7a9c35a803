"""`train`: pretraining, the k-means baseline, discovery and evaluation. Each stage is skipped once its file exists."""

import logging
from contextlib import nullcontext

import torch

from comex_fast.config import Config
from comex_fast.errors import import_extra
from comex_fast.jobs.evaluation import write_results
from comex_fast.jobs.fitting import calibrate, fit_whitening, start_from_graph
from comex_fast.results.metrics import Metrics, kmeans_clusters
from comex_fast.run_folder import RunFolder, read_tensors, write_tensors
from comex_fast.training.loop import fit
from comex_fast.training.phases import Phase, plan_phases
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
        pretraining, discovery = _prepare(setup, run)
        model = setup.model
        if run.model.exists():
            model.load_state_dict(run.read_model())
        else:
            _pretrain(setup, run, pretraining)
            if only_pretrain:
                return {}
            _discover(setup, run, discovery)
        return write_results(setup, truth, run)


def _prepare(setup: Setup, run: RunFolder) -> tuple[Phase, Phase]:
    """Every check that can refuse the run. Only after them does the folder get its config.json."""
    config, task, world = setup.config, setup.task, setup.world
    run.check_settings(config)  # Again, now that no other process can be writing them.
    fingerprint = task.fingerprint()
    run.check_data(fingerprint)
    pretraining, discovery = phases = plan_phases(task, config, world.size)
    if run.model.exists():
        return phases
    model = setup.model  # Building it is what refuses an encoder.
    if config.architecture.pretrained:
        load_pretrained(model, config.architecture.pretrained)
    setup.check_kernels(pretraining)
    setup.check_kernels(discovery)

    world.barrier()
    if world.is_first:
        used = setup.runtime.describe() | {"processes": world.size, "replaced_kernels": list(setup.replaced_kernels)}
        run.describe(config, **used, base_classes=task.base_names, data_fingerprint=fingerprint)
        sampler = discovery.sampler
        logger.info(
            "%d base and %d novel images, %d + %d to a batch; writing to %s",
            *(len(task.base), len(task.novel), sampler.base_rows, sampler.novel_rows, run.path),
        )
        if sampler.novel_rows < config.data.num_novel_classes:
            logger.warning(
                "A batch has %d novel rows for %d clusters, so its pseudo-labels will be vague; raise --batch-size",
                *(sampler.novel_rows, config.data.num_novel_classes),
            )
    return phases


def _pretrain(setup: Setup, run: RunFolder, phase: Phase) -> None:
    fit_whitening(setup)
    if all(setup.world.gather(run.pretrained.exists())):
        setup.model.load_state_dict(read_tensors(run.pretrained), strict=False)
        return
    if phase.epochs:
        fit(phase, setup.step(phase), setup.feed, run, setup.config, setup.world)
    if setup.world.is_first:
        write_tensors(run.pretrained, setup.model.pretrained_state())


def _discover(setup: Setup, run: RunFolder, phase: Phase) -> None:
    config, model, feed, world = setup.config, setup.model, setup.feed, setup.world
    feed.keep(setup.task.novel)
    if not all(world.gather(run.kmeans.exists())):
        features = feed.features(setup.task.novel).numpy()
        if world.is_first:
            clusters = kmeans_clusters(features, config.data.num_novel_classes, config.schedule.seed)
            write_tensors(run.kmeans, {"clusters": torch.from_numpy(clusters)})
        world.barrier()
    start_from_graph(setup)
    if phase.epochs:
        model.head_losses.copy_(fit(phase, setup.step(phase), feed, run, config, world))
    calibrate(setup)
    if world.is_first:
        write_tensors(run.model, model.state_dict())
