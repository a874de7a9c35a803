"""The command line. Each command imports its job when it runs, so --help loads no torch."""

import argparse
import errno
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro
from PIL import Image
from tyro.conf import Positional

from comex_fast import api, limits, official_cli
from comex_fast.config import Config, Execution, flag
from comex_fast.errors import InputError, Stopped, TrainingError
from comex_fast.evaluation.metrics_text import results_table
from comex_fast.presets import PRESETS, preset

PROGRAM = "comex-fast"


@dataclass(frozen=True)
class Reopening:
    """What may differ from when the run trained."""

    data_dir: str | None = None
    """Where the images are now, if they have moved. So are the next two."""
    labelled: str | None = None
    unlabelled: str | None = None
    truth: str | None = None
    """Labels for some or all of the unlabelled photos, to score them against."""
    device: str = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    loader: Literal["auto", "dali", "torch"] = "auto"

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def train(arguments: list[str]) -> None:
    """Train or resume a run. This is the default command."""

    def run(config: Config = _defaults(arguments), estimate: bool = False) -> None:  # noqa: B008
        """Train a classifier for labelled base classes and unlabelled novel ones.

        Args:
            estimate: Time a few steps and print the run's projected length, instead of training.
        """
        with _own_process(config):
            if estimate:
                from comex_fast.jobs.estimate import estimate as project

                print(project(config))
            elif metrics := api.train(config):
                print(results_table(metrics))

    _parse(run, "train", arguments)


def evaluate(arguments: list[str]) -> None:
    """Score a finished run again."""

    def run(run: Positional[Path], reopening: Reopening = Reopening()) -> None:
        """Score a finished run again, and rewrite its metrics.json and assignments.csv."""
        if metrics := api.evaluate(run, **reopening.settings()):
            print(results_table(metrics))

    _parse(run, "evaluate", arguments)


def report(arguments: list[str]) -> None:
    """Write a finished run's report.html again, with the names in its names.csv."""

    def run(run: Positional[Path], reopening: Reopening = Reopening()) -> None:
        """Rewrite a finished run's report.html, metrics.json and assignments.csv, with the names in its names.csv."""
        api.evaluate(run, **reopening.settings(), report=True)

    _parse(run, "report", arguments)


def predict(arguments: list[str]) -> None:
    """Classify image files with a finished run."""

    def run(
        run: Positional[Path],
        paths: Positional[list[Path]],
        out: Path,
        reject_below: float = 0.0,
        device: str = "auto",
        top_k: int = 1,
        reject_unfamiliar: float = 0.0,
    ) -> None:
        """Classify files, and the images in folders at any depth, into a CSV file.

        Args:
            reject_below: Give no label where the confidence, from 0 to 1, is below this.
            top_k: Write this many labels for each image, the likeliest first.
            reject_unfamiliar: Give no label to an image that is unlike all the classes. This is the share, from 0 to 1,
                of images like the run's own that are rejected too, such as 0.05.
        """
        from comex_fast.jobs.predict import predict

        predict(run, paths, out, device, reject_below, top_k, reject_unfamiliar)

    _parse(run, "predict", arguments)


def review(arguments: list[str]) -> None:
    """Open a page to name, correct and refine a run on your own photos."""

    def run(run: Positional[Path], port: int = 0, browser: bool = True) -> None:
        """Serve the review page on this machine only, until Ctrl-C. Each action is saved at once.

        Args:
            port: 0 takes a free one.
            browser: Open the page in the default browser.
        """
        from comex_fast.jobs.review import serve

        serve(run, port, browser)

    _parse(run, "review", arguments)


def refine(arguments: list[str]) -> None:
    """Apply names.csv and corrections.csv, take in new photos, and train again in place."""

    def run(run: Positional[Path], add: tuple[Path, ...] = (), device: str = "auto") -> None:
        """Apply a run's names.csv and corrections.csv, and fit its classifier again from stored features.

        Args:
            add: New photos, as files or folders at any depth.
            device: Where the new photos are encoded.
        """
        api.refine(run, add, device)

    _parse(run, "refine", arguments)


def sort(arguments: list[str]) -> None:
    """Copy or link a run's photos into a folder for each label."""

    def run(run: Positional[Path], out: Path, link: bool = False) -> None:
        """Write OUT/<label>/<file> for each row of assignments.csv. No photo is moved, changed or overwritten.

        Args:
            link: Make symbolic links in place of copies.
        """
        api.sort(run, out, link)

    _parse(run, "sort", arguments)


def sweep(arguments: list[str]) -> None:
    """Train several seeds, the paper's ablation or a grid, and summarise them."""

    def run(
        config: Config = _defaults(arguments).with_settings(report=False),  # noqa: B008
        seeds: tuple[int, ...] = (0, 1, 2),
        ablation: bool = False,
        grid: tuple[str, ...] = (),
        pretrain_each_seed: bool = False,
    ) -> None:
        """Train many runs under --out, and write summary.md, summary.csv and summary.png there.

        Args:
            ablation: Run the paper's nine combinations of experts, regulariser and queue.
            grid: Try every combination of these values, as in: queue-size=100,500 queue-alpha=0.3,0.5
            pretrain_each_seed: Give each seed its own pretraining, instead of sharing the first one's.
        """
        values = dict(_grid_axis(axis, config) for axis in grid)
        with _own_process(config):
            from comex_fast.jobs.sweep import sweep, variants

            print(sweep(config, seeds, variants(config, ablation, values), pretrain_each_seed))

    _parse(run, "sweep", arguments)


def export(arguments: list[str]) -> None:
    """Write a run as an ONNX predictor or an official .cp file."""

    def run(run: Positional[Path], format: Literal["onnx", "official"], out: Path) -> None:
        """Write a run in another program's format.

        Args:
            format: onnx: the predictor with its labels and preprocessing. official: the ComEx code's state dict.
        """
        from comex_fast.jobs.export import export_official, export_onnx

        (export_onnx if format == "onnx" else export_official)(run, out)

    _parse(run, "export", arguments)


def pretrain(arguments: list[str]) -> None:
    """Pretraining, with the flags of the official main_pretrain.py."""
    config, checkpoint = official_cli.parse("pretrain", arguments)
    with _own_process(config):
        from comex_fast.jobs.export import export_official
        from comex_fast.jobs.train import train

        train(config, only_pretrain=True)
    if os.environ.get("RANK", "0") == "0":
        export_official(config.run_folder, checkpoint)


def discover(arguments: list[str]) -> None:
    """Discovery, with the flags of the official main_discover.py."""
    config, _ = official_cli.parse("discover", arguments)
    with _own_process(config):
        if metrics := api.train(config):
            print(results_table(metrics))


def cache(arguments: list[str]) -> None:
    """Show the size of the feature store and the file indexes, or clear them."""

    def run(cache_dir: Path = Path(Execution.cache_dir), clear: bool = False) -> None:
        """Show what the cache holds.

        Args:
            clear: Empty it first. No run is harmed, but the next one reads and encodes its images again.
        """
        from comex_fast.jobs.cache import clear_cache, describe_cache

        if clear:
            clear_cache(cache_dir.expanduser())
        print(describe_cache(cache_dir.expanduser()))

    _parse(run, "cache", arguments)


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
    """Check the kernels, compilation, graph capture and the decoders on this machine."""

    def run(device: str = "auto") -> None:
        """Print the environment and check each fast path. The exit status is 1 if one fails."""
        with _own_process(preset(device=device, backend="triton")):
            from comex_fast.jobs.doctor import examine

            examine(device)

    _parse(run, "doctor", arguments)


COMMANDS = {
    command.__name__: command
    for command in (
        *(train, review, refine, sort, evaluate, predict, report),
        *(sweep, export, prepare, cache, doctor, pretrain, discover),
    )
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] in (["-h"], ["--help"]):
        print(_overview())
        return 0
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "train"
    logger = logging.getLogger("comex_fast")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    Image.MAX_IMAGE_PIXELS = limits.MAX_PIXELS // 2  # Pillow warns above this, and refuses twice as many.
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
    except InputError as error:
        return _fail(error, 2)
    except OSError as error:
        return _fail(error, 1 if error.errno == errno.ENOSPC else 2)
    return 0


@contextmanager
def _own_process(config: Config) -> Iterator[None]:
    """Check the settings, and tune this process for training on them."""
    limits.check(config)
    with api.interpreting_where_asked(config):
        from comex_fast.machine.process import keep_freed_memory
        from comex_fast.machine.runtime import find_device

        if find_device(config.execution.device).type == "cpu":
            keep_freed_memory()
        yield


def _defaults(arguments: list[str]) -> Config:
    """The preset that the other flags change."""
    parser = argparse.ArgumentParser(f"{PROGRAM} train", add_help=False, allow_abbrev=False)
    parser.add_argument("--preset")
    parser.add_argument("--recipe")
    parser.add_argument("--method", default="comex")
    parser.add_argument("--data-dir", "--data_dir")
    parser.add_argument("--labelled")
    parser.add_argument("--unlabelled")
    chosen = vars(parser.parse_known_args(arguments)[0])
    return preset(chosen.pop("preset"), **chosen)


def _grid_axis(axis: str, config: Config) -> tuple[str, list[Any]]:
    """`queue-size=100,500` as a setting and its values, each parsed as its flag would be."""
    name, _, values = axis.partition("=")
    name = name.replace("-", "_")
    settings = {name: value for group in config.groups().values() for name, value in vars(group).items()}
    if not values or name not in settings or name in ("seed", "out"):
        raise InputError(f"--grid {axis} is not SETTING=VALUE,VALUE for a setting other than seed and out")

    def parsed(value: str) -> Any:
        words = [flag(name), *value.split()]
        if isinstance(settings[name], bool) and value.lower() in ("true", "false"):
            words = [flag(name if value.lower() == "true" else f"no_{name}")]
        return tyro.cli(Config, default=config, args=words, config=(tyro.conf.OmitArgPrefixes,)).settings()[name]

    return name, list(dict.fromkeys(map(parsed, values.split(","))))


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
