"""The command line. Each command imports its job when it runs, so --help loads no torch."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import tyro
from tyro.conf import Positional

from comex_fast import api
from comex_fast.config import Config
from comex_fast.errors import InputError, Stopped, TrainingError
from comex_fast.presets import PRESETS, preset
from comex_fast.results.table import results_table

PROGRAM = "comex-fast"


def train(arguments: list[str]) -> None:
    """Train or resume a run. This is the default command."""

    def run(config: Config = _defaults(arguments), estimate: bool = False) -> None:  # noqa: B008
        """Train a classifier for labelled base classes and unlabelled novel ones.

        Args:
            estimate: Time a few steps and print the run's projected length, instead of training.
        """
        if estimate:
            api.prepare_process(config)
            from comex_fast.jobs.estimate import estimate as project

            print(project(config))
        elif metrics := api.train(config):
            print(results_table(metrics))

    _parse(run, "train", arguments)


def evaluate(arguments: list[str]) -> None:
    """Score a finished run again."""

    def run(
        run: Positional[Path],
        data_dir: str | None = None,
        device: str = "auto",
        precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto",
        loader: Literal["auto", "dali", "torch"] = "auto",
    ) -> None:
        """Score a finished run again, and rewrite its metrics.json and assignments.csv.

        Args:
            data_dir: Where the images are now, if they have moved.
        """
        moved = {"data_dir": data_dir} if data_dir else {}
        if metrics := api.evaluate(run, device=device, precision=precision, loader=loader, **moved):
            print(results_table(metrics))

    _parse(run, "evaluate", arguments)


def prepare(arguments: list[str]) -> None:
    """Write a downsized copy of a data set."""

    def run(
        source: Positional[Path],
        target: Positional[Path],
        size: int = 256,
        quality: int = 90,
        workers: int | None = None,
    ) -> None:
        """Write a downsized copy of a data set. The same command resumes.

        Args:
            size: The shorter side, in pixels. Smaller images keep their size.
            quality: JPEG quality.
            workers: Threads. None: one for each core.
        """
        from comex_fast.jobs.prepare import prepare

        print(prepare(source, target, size, quality, workers))

    _parse(run, "prepare", arguments)


def doctor(arguments: list[str]) -> None:
    """Check the kernels, compilation, graph capture and DALI on this machine."""

    def run(device: str = "auto") -> None:
        """Print the environment and check each fast path. The exit status is 1 if one fails."""
        api.prepare_process(preset(device=device, backend="triton"))
        from comex_fast.jobs.doctor import examine

        examine(device)

    _parse(run, "doctor", arguments)


COMMANDS = {command.__name__: command for command in (train, evaluate, prepare, doctor)}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] in (["-h"], ["--help"]):
        print(_overview())
        return 0
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "train"
    logger = logging.getLogger("comex_fast")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    try:
        if name not in COMMANDS:
            raise InputError(f"there is no command {name!r}; choose from {', '.join(COMMANDS)}")
        COMMANDS[name](arguments)
    except Stopped as stop:
        return _fail(stop, 128 + stop.signal_number)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except TrainingError as error:
        return _fail(error, 1)
    except (InputError, OSError) as error:
        return _fail(error, 2)
    return 0


def _defaults(arguments: list[str]) -> Config:
    """The preset that the other flags change."""
    parser = argparse.ArgumentParser(f"{PROGRAM} train", add_help=False, allow_abbrev=False)
    parser.add_argument("--preset")
    parser.add_argument("--data-dir", "--data_dir")
    chosen, _ = parser.parse_known_args(arguments)
    return preset(chosen.preset or ("small" if chosen.data_dir else "digits"))


def _parse(run: Callable[..., None], command: str, arguments: list[str]) -> None:
    tyro.cli(run, prog=f"{PROGRAM} {command}", args=arguments, config=(tyro.conf.OmitArgPrefixes,))


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{command.__doc__}" for name, command in COMMANDS.items())
    return (
        f"usage: {PROGRAM} [COMMAND] [OPTIONS]\n\nNovel class discovery by the ComEx method.\n\n{commands}\n\n"
        f"Presets: {', '.join(PRESETS)}\n`{PROGRAM} COMMAND --help` lists a command's options."
    )


def _fail(message: object, status: int) -> int:
    print(f"{PROGRAM}: {message}", file=sys.stderr)
    return status
