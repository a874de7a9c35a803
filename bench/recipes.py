"""What `--recipe fast` saves.

python -m bench.recipes DATA [PRESET]    the FLOP/s of its discovery step, beside that of the preset's own recipe
python -m bench.recipes --plot FILE.png  accuracy against arithmetic, from bench/results/arithmetic.csv
"""

import argparse
import csv
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from comex_fast import Config, preset
from comex_fast.jobs.opening import new_model, open_feed, read_task
from comex_fast.machine.process import keep_freed_memory, started
from comex_fast.machine.runtime import wait_for
from comex_fast.method.model import ModelWithHeads
from comex_fast.tables import markdown_table
from comex_fast.training import arithmetic
from comex_fast.training.phases import plan_discovery
from comex_fast.training.trainer import Trainer

POINTS = Path(__file__).parent / "results/arithmetic.csv"
_ROUNDS, _STEPS = 7, 4


def _timer(config: Config, stack: ExitStack) -> tuple[Callable[[], float], float]:
    """A function that gives a step's seconds, with its loading, and the step's FLOP."""
    machine = stack.enter_context(started(config.execution))
    (task, _), model = read_task(config, machine), new_model(config, machine)
    assert isinstance(model, ModelWithHeads)
    phase, feed = plan_discovery(task, config, 1), open_feed(task, model, config, machine)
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
        config = preset(name, recipe=recipe, data_dir=data, train_per_class=100, test_per_class=1, start_size=None)
        with ExitStack() as stack:
            timer, flop = _timer(config, stack)
            seconds = statistics.median(timer() for _ in range(_ROUNDS))
        rates.append(flop / seconds)
        figures = f"{flop / 1e9:.1f}", f"{1000 * seconds:.0f}", f"{rates[-1] / 1e9:.1f}", f"{rates[-1] / rates[0]:.2f}"
        rows.append([config.recipe, *figures])
    return markdown_table(["Recipe", "GFLOP", "ms", "GFLOP/s", "Ratio"], rows)


def plot(path: Path) -> None:
    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="PFLOP", ylabel="Accuracy on CIFAR-10's novel classes (%)")
    with POINTS.open(encoding="utf-8") as file:
        for series, rows in groupby(csv.DictReader(file), lambda row: row["series"]):
            axes.plot(
                *zip(*((float(row["pflop"]), float(row["novel"])) for row in rows), strict=True), "o-", label=series
            )
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.recipes", description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("preset", nargs="?", default="small")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if arguments.plot:
        plot(arguments.plot)
    elif arguments.data:
        print(rates_table(arguments.data, arguments.preset))
    else:
        parser.error("give a data folder, or --plot")


if __name__ == "__main__":
    main()
