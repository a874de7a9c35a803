"""The FLOP/s of the fast recipe's discovery step, beside that of the preset's own recipe.

python -m bench.recipes DATA [PRESET]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from comex_fast import Config, preset
from comex_fast.io.tables import markdown_table
from comex_fast.jobs.opening import open_feed, read_task
from comex_fast.jobs.planning import resolved
from comex_fast.jobs.python_inputs import PythonInputs
from comex_fast.machine.process import keep_freed_memory, started
from comex_fast.machine.runtime import wait_for
from comex_fast.methods.model import ModelWithHeads
from comex_fast.training import arithmetic
from comex_fast.training.trainer import Trainer

_ROUNDS, _STEPS = 7, 4


def _timer(config: Config, stack: ExitStack) -> tuple[Callable[[], float], float]:
    """A function that gives a step's seconds, with its loading, and the step's FLOP."""
    machine = stack.enter_context(started(config.execution))
    task, _ = read_task(config, machine)
    config, model, (_, phase), machine = resolved(config, task, machine, PythonInputs(), None)
    assert isinstance(model, ModelWithHeads)
    feed = open_feed(task, model, config, machine)
    step = stack.enter_context(closing(Trainer(config, machine, model, feed).build_step(phase)))
    batches = stack.enter_context(closing(feed.batches(phase.sampler.draws(0, 1000), lambda _: phase.full_size)))
    step.learning_rate.fill_(phase.schedule.min_lr)

    def seconds(steps: int = _STEPS) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            step(next(batches))
        wait_for(model.device)
        return (time.perf_counter() - began) / steps

    seconds(step.start_up_calls + 1)
    return seconds, arithmetic.of_phase(phase, model, config) / phase.steps


def rates_table(data: Path, name: str) -> str:
    """Building a step drops the other's compiled code, so they are timed one after the other."""
    keep_freed_memory()
    rows, rates = [], []
    for recipe in None, "fast":
        config = preset(name, recipe=recipe, data_dir=data, test_per_class=1)
        with ExitStack() as stack:
            timer, flop = _timer(config, stack)
            seconds = statistics.median(timer() for _ in range(_ROUNDS))
        rates.append(flop / seconds)
        figures = f"{flop / 1e9:.1f}", f"{1000 * seconds:.0f}", f"{rates[-1] / 1e9:.1f}", f"{rates[-1] / rates[0]:.2f}"
        rows.append([config.recipe, *figures])
    return markdown_table(["Recipe", "GFLOP", "ms", "GFLOP/s", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.recipes", description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path)
    parser.add_argument("preset", nargs="?", default="small")
    arguments = parser.parse_args()
    print(rates_table(arguments.data, arguments.preset))


if __name__ == "__main__":
    main()
