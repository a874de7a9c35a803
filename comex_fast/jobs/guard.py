"""Finds out whether tuning helps, by a trial in which some known classes stand in for the new ones."""

import copy
import shutil
import time
from dataclasses import replace

import numpy as np

from comex_fast.config import Config
from comex_fast.data.task import Task
from comex_fast.discovery.communities import FREE
from comex_fast.discovery.separation import mean_average_precision
from comex_fast.discovery.space import Space
from comex_fast.io.files import read_json, write_json
from comex_fast.jobs import fitting
from comex_fast.machine.process import seed_torch
from comex_fast.methods.model import ModelWithHeads
from comex_fast.runs.folder import RunFolder
from comex_fast.training import arithmetic
from comex_fast.training.trainer import Trainer

_HIDDEN_SHARE, _FEWEST_HIDDEN = 0.25, 2
# A smaller gain on a few classes may be chance, and tuning that fails costs more than tuning that works gains.
_LEAST_GAIN = 1.05


def tuning_helps(trainer: Trainer, task: Task, requested: Config, run: RunFolder) -> bool:
    """Every rank goes on with the first one's verdict, which the run keeps. The encoder is left as it was."""
    world, began = trainer.machine.world, time.perf_counter()
    if (stored := world.gather(read_json(run.guard) if run.guard.exists() else None)[0]) is not None:
        return stored["tunes"]
    count, scratch = len(task.base_names), RunFolder(run.path / ".trial")
    scores: dict[str, float] = {}
    flop = 0
    if count >= 2 * _FEWEST_HIDDEN:
        classes = np.random.default_rng(requested.schedule.seed).permutation(count)
        hidden = classes[: max(_FEWEST_HIDDEN, round(_HIDDEN_SHARE * count))]
        scores, flop = world.gather(_trial(trainer, task, hidden, requested, scratch))[0]
    tunes = bool(scores) and scores["tuned"] > _LEAST_GAIN * scores["frozen"]
    if world.is_first:
        run.ledger.enter("guard", flop=flop, seconds=time.perf_counter() - began)
        write_json(run.guard, {"tunes": tunes} | scores)
        shutil.rmtree(scratch.path, ignore_errors=True)
    return tunes


def _trial(
    trainer: Trainer, task: Task, hidden: np.ndarray, requested: Config, scratch: RunFolder
) -> tuple[dict[str, float], int]:
    """The hidden classes' mean average precision before and after half of the tuning, and its arithmetic."""
    feed, encoder = trainer.feed, trainer.model.encoder
    own, labels = _hiding(feed.trainable(task), hidden)
    rows, given = np.append(own.base, own.novel), np.append(own.base_labels, np.full(len(own.novel), FREE))

    def score() -> float:
        features = feed.features(rows)
        return mean_average_precision(Space.fit(features, given, np.random.default_rng(0)).place(features), labels)

    frozen, weights, asked = score(), copy.deepcopy(encoder.state_dict()), requested.data.num_novel_classes
    novel = asked if asked == "auto" else min(asked + len(hidden), len(own.novel))
    config = trainer.config.with_defaults(num_base_classes=len(own.base_names), num_novel_classes=novel)
    config = config.with_defaults(epochs=config.schedule.epochs // 2, tensorboard=False, wandb=None)
    # Its shapes are its own, and it is too short to repay their compilation.
    machine = trainer.machine._replace(runtime=replace(trainer.machine.runtime, compile=False))
    seed_torch(config.schedule.seed, machine.runtime.device)
    model, found = ModelWithHeads(encoder, config).to(trainer.model.device), fitting.take_survey(feed, own, config)
    found = machine.world.gather(found)[0]
    tried = fitting.with_survey(Trainer(config, machine, model, feed, own_method=trainer.own_method), own, found)
    fitting.start_from_graph(tried, own.with_labels(found.labels), found)
    scratch.path.mkdir(exist_ok=True)
    if (phase := tried.plan_discovery(own, found)).epochs:
        tried.fit(phase, scratch)
    tuned = score()
    encoder.load_state_dict(weights)
    return {"frozen": frozen, "tuned": tuned}, arithmetic.of_phase(phase, tried.model, tried.config)


def _hiding(task: Task, hidden: np.ndarray) -> tuple[Task, np.ndarray]:
    """The task with these classes in its pile, and for its base and then its novel rows, a hidden label or -1."""
    is_hidden, shown = np.isin(task.base_labels, hidden), np.setdiff1d(np.arange(len(task.base_names)), hidden)
    own = replace(
        task,
        base=task.base[~is_hidden],
        base_labels=np.searchsorted(shown, task.base_labels[~is_hidden]),
        novel=np.append(task.novel, task.base[is_hidden]),
        base_names=[task.base_names[number] for number in shown],
    )
    return own, np.append(np.full(len(own.base) + len(task.novel), -1), task.base_labels[is_hidden])
