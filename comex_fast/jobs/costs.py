"""Enters the cost of each stage of `train` in the run's ledger. Baselines and evaluation are not part of it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from comex_fast.config import Config
from comex_fast.data.task import Task
from comex_fast.machine.world import World
from comex_fast.methods.model import Model
from comex_fast.runs.folder import RunFolder, weights_file
from comex_fast.training import arithmetic
from comex_fast.training.feeds import Feed
from comex_fast.training.phases import Phase
from comex_fast.training.trainer import Trainer


@contextmanager
def costing(stage: str, run: RunFolder, world: World, feed: Feed) -> Iterator[None]:
    """For a stage that fits something at once. Its passes through the encoder are nearly all of its arithmetic."""
    began, live = time.perf_counter(), feed.live
    before = live.encoded if live else 0
    yield
    if world.is_first:
        flop = (live.encoded - before) * live.encoder.image_flop() if live and live.encoded > before else 0
        run.ledger.enter(stage, flop=flop, seconds=time.perf_counter() - began)


def enter_phase(phase: Phase, trainer: Trainer, run: RunFolder) -> None:
    """Its arithmetic, as the loop enters its time. A pretraining that another run did counts as this run's."""
    if not trainer.machine.world.is_first:
        return
    source = trainer.config.architecture.pretrained
    if source and phase.name == "pretraining":
        run.ledger.enter(phase.name, **RunFolder(weights_file(source).parent).ledger.entry(phase.name))
    else:
        run.ledger.enter(phase.name, flop=arithmetic.of_phase(phase, trainer.model, trainer.config))


def enter_stored_features(task: Task, model: Model, config: Config, run: RunFolder, seconds: float) -> None:
    """A frozen encoder's arithmetic counts whole, also where the feature store spared it."""
    views = (1 + config.architecture.token_views + config.architecture.frozen_views * config.trains) * (
        len(task.base) + len(task.novel)
    )
    each = model.encoder.image_flop()
    stage = "tokens" if config.architecture.token_views else "features"
    run.ledger.enter(stage, flop=views * each, seconds=run.ledger.entry(stage)["seconds"] + seconds)
