"""The training loop, for either phase."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing

import torch
from torch import Tensor

from comex_fast.config import Config
from comex_fast.errors import InputError, Stopped
from comex_fast.machine.world import World
from comex_fast.methods.method import Tools
from comex_fast.runs.folder import RunFolder
from comex_fast.training.feeds import Feed
from comex_fast.training.interruption import SaveClock, stop_signals
from comex_fast.training.loggers import open_loggers
from comex_fast.training.phases import Phase
from comex_fast.training.progress import Progress, diverged
from comex_fast.training.step import Step

logger = logging.getLogger(__name__)


def fit(
    phase: Phase,
    step: Step,
    feed: Feed,
    run: RunFolder,
    config: Config,
    tools: Tools,
    score: Callable[[int], dict[str, float]] | None,
) -> Tensor:
    """As `Trainer.fit`, up to the last step."""
    execution, steps_per_epoch, world = config.execution, phase.sampler.steps_per_epoch, tools.world
    start, clock = _restore(phase, step, run), SaveClock(execution.checkpoint_minutes)
    began = time.perf_counter() - (run.ledger.entry(phase.name)["seconds"] if start else 0)
    step.follow([phase.rate_at(number) for number in range(start, phase.steps)])
    if 0 < start < phase.steps and world.is_first:
        logger.info("Resuming %s at step %d of %d", phase.name, start, phase.steps)

    with ExitStack() as stack:
        stack.callback(step.close)
        signals = stack.enter_context(stop_signals())
        loggers = open_loggers(run, config, phase.name, start) if world.is_first else []
        progress = stack.enter_context(closing(Progress(phase, start, loggers, world.is_first, step.runtime.device)))
        batches = stack.enter_context(closing(feed.batches(phase.sampler.draws(start, phase.steps), phase.image_size)))
        watched = progress.watch(batches)
        if execution.profile and world.is_first:
            watched = _profiled(watched, step.start_up_calls, str(run.path / f"trace-{phase.name}.json"))

        for done, batch in enumerate(watched, start + 1):
            epoch, position = divmod(done - 1, steps_per_epoch)
            if position == 0:
                step.totals.zero_()
                if epoch == 0:
                    step.method.start(tools)
                if phase.begins_round(epoch):
                    step.method.begin_round(epoch, tools)
                step.learner.train()
            step(batch)

            epoch_ended = position + 1 == steps_per_epoch
            stop, due = world.largest(max(signals, default=0), int(clock.is_due(epoch_ended)))
            save = stop or due or done == phase.steps
            round_ended = epoch_ended and (phase.begins_round(epoch + 1) or done == phase.steps)
            if save or round_ended or done % execution.log_every == 0:
                figures = score(int(step.totals[1:].argmin())) if score and round_ended else {}
                progress.report(done, step.totals, figures)
            if save:
                _check_weights(phase, step, epoch)
                if stop or due or phase.sampler.novel_rows:  # Pretraining's weights get a file of their own at once.
                    with clock.saving():
                        _save(phase, step, done, run, world)
                if world.is_first:
                    run.ledger.enter(phase.name, seconds=time.perf_counter() - began)
            if stop:
                raise Stopped(stop)
        if signals and world.size == 1:  # It came during the last save.
            raise Stopped(signals[0])
    return step.totals[1:] / steps_per_epoch


def _check_weights(phase: Phase, step: Step, epoch: int) -> None:
    """A finite loss does not show that the update after it was finite."""
    sums = [tensor.sum(dtype=torch.float32) for tensor in step.learner.state_dict().values()]
    if (~torch.stack(sums).isfinite()).any():
        raise diverged(phase, epoch, "the weights")


def _save(phase: Phase, step: Step, done: int, run: RunFolder, world: World) -> None:
    if world.is_first:
        run.write_checkpoint({"phase": phase.name, "step": done, **step.state_dict()})
    world.barrier()


def _restore(phase: Phase, step: Step, run: RunFolder) -> int:
    """Load this phase's checkpoint, and return the number of steps that it had done."""
    checkpoint = run.read_checkpoint()
    if checkpoint is None or checkpoint["phase"] != phase.name:
        return 0
    try:
        step.load_state_dict(checkpoint)
    except (RuntimeError, KeyError, ValueError) as error:
        raise InputError(f"{run.checkpoint} is from a run with other classes or another model: {error}") from error
    return checkpoint["step"]


def _profiled(batches: Iterator[list[Tensor]], start_up_calls: int, path: str) -> Iterator[list[Tensor]]:
    """Trace three steps, after those that compile and capture."""
    schedule = torch.profiler.schedule(wait=max(4, start_up_calls), warmup=1, active=3, repeat=1)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda trace: trace.export_chrome_trace(path)
    ) as profiler:
        for batch in batches:
            yield batch
            profiler.step()
