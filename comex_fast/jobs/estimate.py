"""`train --estimate`: times a few steps of each phase and projects the run. It writes no run folder."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing

from comex_fast.config import Config
from comex_fast.errors import InputError
from comex_fast.io.tables import markdown_table
from comex_fast.jobs.opening import announce, open_feed, read_task
from comex_fast.jobs.planning import resolved
from comex_fast.jobs.python_inputs import PythonInputs
from comex_fast.machine.memory import advising_on_memory
from comex_fast.machine.process import started
from comex_fast.machine.runtime import wait_for
from comex_fast.methods.model import ModelWithHeads
from comex_fast.training import arithmetic
from comex_fast.training.kernel_choice import begin, encoder_checks, method_checks
from comex_fast.training.phases import Phase
from comex_fast.training.trainer import Trainer

_SECONDS = 3.0
_MOST_STEPS = 200


def estimate(config: Config) -> str:
    if not config.trains:
        raise InputError("--estimate times steps of training, and this run has none: its time is the encoder's pass")
    rows, total, flop = [], 0.0, 0
    with started(config.execution) as machine, advising_on_memory(config):
        task, _ = read_task(config, machine)
        config, model, phases, machine = resolved(config, task, machine, PythonInputs(), None)
        announce(machine)
        assert isinstance(model, ModelWithHeads)
        feed = open_feed(task, model, config, machine)
        for phase in phases:
            if phase.sampler.novel_rows:
                feed.keep(task.novel)
            checks = [*encoder_checks(model, phase, config, machine), *method_checks(model, phase, config, machine)]
            trainer = Trainer(config, machine, model, feed, begin(checks, config, machine)())
            rounds = sum(map(phase.begins_round, range(phase.epochs))) + bool(config.objective.head_epochs)
            flop += arithmetic.of_phase(phase, model, config) + rounds * arithmetic.of_round(phase, model, config)
            for size, epochs in Counter(map(phase.image_size, range(phase.epochs))).items():
                start_up, compute, data, together = _time_steps(trainer, phase, size)
                seconds = start_up + together * epochs * phase.sampler.steps_per_epoch
                total += seconds
                speeds = (f"{phase.batch_rows / step:,.0f}" for step in (compute, data, together))
                limit = "data" if data > compute else "compute"
                rows.append([f"{phase.name}, {epochs} epochs at {size} px", limit, *speeds, _duration(seconds)])
        if not machine.world.is_first:
            return ""
    header = ["Phase", "Limited by", "Compute alone (images/s)", "Data alone", "Together", "Time"]
    totals = f"Projected length, without evaluation: {_duration(total)}\nArithmetic: {flop / 1e15:.3g} PFLOP"
    return f"{markdown_table(header, rows, text_columns=2)}\n{totals}"


def _time_steps(trainer: Trainer, phase: Phase, size: int) -> tuple[float, float, float, float]:
    """Seconds of start-up, and seconds a step for compute alone, data alone and both."""
    device, world = trainer.model.device, trainer.machine.world

    def timed(work: Callable[[], object], least: int) -> float:
        began, count = time.perf_counter(), 0
        # Every rank must take the same number of steps.
        while count < least or (
            count < _MOST_STEPS and not world.largest(int(time.perf_counter() - began > _SECONDS))[0]
        ):
            work()
            count += 1
        wait_for(device)
        return (time.perf_counter() - began) / count

    began = time.perf_counter()
    draws = phase.sampler.draws(0, 4 * _MOST_STEPS)
    with closing(trainer.build_step(phase)) as step, closing(trainer.feed.batches(draws, lambda _: size)) as batches:
        batch = next(batches)
        for _ in range(step.start_up_calls):
            step(batch)
        wait_for(device)
        start_up = time.perf_counter() - began
        compute = timed(lambda: step(batch), 2)
        together = timed(lambda: step(next(batches)), 3)
    with closing(trainer.feed.batches(phase.sampler.draws(0, 4 * _MOST_STEPS), lambda _: size)) as batches:
        return start_up, compute, timed(lambda: next(batches), 4), together


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
