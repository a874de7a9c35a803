"""Opens what a job works on: its images, its model, and the source of their features."""

import logging
import os
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import torch
from torch import nn

from comex_fast.config import Config
from comex_fast.data.finding.photos import load_photos
from comex_fast.data.finding.sources import load_benchmark
from comex_fast.data.images import Images, Named
from comex_fast.data.task import Task, Truth
from comex_fast.encoders.encoder import Encoder
from comex_fast.errors import InputError, some_of
from comex_fast.features.sources import FeatureSource, LiveFeatures, StoredFeatures, encoder_digest
from comex_fast.features.store import FeatureStore
from comex_fast.jobs.python_inputs import PythonInputs
from comex_fast.machine.memory import check_heads_fit
from comex_fast.machine.process import Machine, seed_torch
from comex_fast.methods.model import Model, ModelWithHeads, encoder_for, finished_model
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.manifest import Manifest
from comex_fast.runs.old_manifests import recover_manifest
from comex_fast.settings.groups import DATASET
from comex_fast.training.feeds import Feed, ImageFeed
from comex_fast.training.frozen_feed import FrozenFeed
from comex_fast.training.loader_choice import build_loader
from comex_fast.training.token_feed import TokenFeed

logger = logging.getLogger(__name__)


def read_task(
    config: Config,
    machine: Machine,
    inputs: PythonInputs = PythonInputs(),
    left_out: Collection[Named] = (),
    begun_with: np.ndarray | None = None,
) -> tuple[Task, Truth]:
    """`begun_with` are the digests in the manifest of a run that has begun."""
    inputs.check_against(config)
    if config.data.truth == DATASET:  # It is only scored against, so it need not be given again.
        config = config.with_settings(truth=None)
    with machine.world.first_rank_first():
        if config.data.labelled:
            task, truth = load_photos(config.data, config.cache_folder, inputs.datasets, left_out, begun_with)
        else:
            task, truth = load_benchmark(config.data, config.cache_folder, left_out)
    # A file that was listed and then could not be opened may be on a card or a share that is away.
    if gone := [path for path in task.damaged if path not in task.reasons and not os.path.lexists(path)]:
        raise InputError(f"{some_of(gone)} is listed but not there; is its drive away? Put it back, and try again")
    return task, truth


def read_manifest(run: RunFolder, config: Config, machine: Machine, inputs: PythonInputs) -> Manifest | None:
    """The images that the run began with. None if it has not begun."""
    has_begun, manifest = machine.world.gather((run.config.exists(), run.read_manifest()))[0]
    if manifest or not has_begun:
        return manifest
    only_base = np.zeros(0, np.int64)  # The first release took no other class of --labelled.
    return recover_manifest(run, lambda left_out: read_task(config, machine, inputs, left_out, only_base)[0])


def new_model(config: Config, machine: Machine, module: nn.Module | None = None) -> Model:
    """The model that training starts from: on the device, with the seed's first weights."""
    return _placed(ModelWithHeads if config.trains else Model, config, machine, module)


def trained_model(run: RunFolder, config: Config, machine: Machine, module: nn.Module | None = None) -> Model:
    model = _placed(finished_model, config, machine, module)
    run.load_model(model)
    return model


def _placed(
    build: Callable[[Encoder, Config], Model], config: Config, machine: Machine, module: nn.Module | None
) -> Model:
    runtime, world = machine
    seed_torch(config.schedule.seed, runtime.device)
    with world.first_rank_first():
        encoder = encoder_for(config, module)
    if config.trains:
        check_heads_fit(config, encoder.dim, runtime.device)
    model = build(encoder, config)
    if config.schedule.sync_batch_norm and world.size > 1:
        if runtime.device.type != "cuda":
            raise InputError("--sync-batch-norm needs CUDA devices")
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(model.encoder)
    model.encoder.channels_last()
    return model.to(runtime.device, non_blocking=runtime.device.type == "cuda")


def stored_features(images: Images, encoder: Encoder, config: Config, machine: Machine) -> StoredFeatures:
    store, digest = FeatureStore(config.cache_folder), encoder_digest(encoder)
    open_loader = partial(
        build_loader, preprocessing=encoder.preprocessing, execution=config.execution, runtime=machine.runtime
    )
    return StoredFeatures(encoder, digest, images, open_loader, store, config.augmentation, machine)


def open_features(images: Images, encoder: Encoder, config: Config, machine: Machine) -> FeatureSource:
    if not config.trains_on_images:
        return stored_features(images, encoder, config, machine)
    loader = build_loader(images, encoder.preprocessing, config.execution, *machine)
    return LiveFeatures(encoder, loader, machine)


def open_feed(task: Task, model: Model, config: Config, machine: Machine) -> Feed:
    """With stored features or tokens, this encodes every image that the store lacks."""
    encoder, views = model.encoder, config.architecture.frozen_views
    if views:
        source = stored_features(task.images, encoder, config, machine)
        return FrozenFeed(source, task, views if config.trains else 0, model.whitening)
    if config.architecture.token_views:
        return TokenFeed(stored_features(task.images, encoder, config, machine), task, config)
    loader = build_loader(task.images, encoder.preprocessing, config.execution, *machine)
    return ImageFeed(loader, encoder, machine)


def announce(machine: Machine) -> None:
    runtime, world = machine
    if world.is_first:
        logger.info("Running on %s%s", runtime, f", {world.size} processes" if world.size > 1 else "")
