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

from comex_fast import api, official_cli
from comex_fast.config import NAMES, Config, planned_again, preset
from comex_fast.errors import InputError, Stopped, TrainingError
from comex_fast.evaluation.metrics_text import results_table
from comex_fast.io.files import check_replaceable
from comex_fast.settings import checks
from comex_fast.settings.bounds import MAX_PIXELS
from comex_fast.settings.groups import LOCATIONS, MODULE, Execution, flag
from comex_fast.settings.presets import PRESETS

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

    defaults, arguments = _defaults(arguments)

    def run(config: Config = defaults, estimate: bool = False) -> None:
        """Train a classifier for labelled base classes and unlabelled novel ones.

        `--config RUN/config.json` starts from that run's settings, in place of a preset's.

        Args:
            estimate: Time a few steps and print the run's projected length, instead of training.
        """
        config = _as_chosen(config, defaults, arguments)
        with _own_process(config):
            if estimate:
                from comex_fast.jobs.estimate import estimate as project

                print(project(config))
            elif metrics := api.train(config):
                print(results_table(metrics))

    _parse(run, "train", arguments)


def evaluate(run: Positional[Path], reopening: Reopening = Reopening(), on: Path | None = None) -> None:
    """Score a finished run again, and rewrite its metrics.json and assignments.csv.

    Args:
        on: Score it on these labelled images instead, as class folders or a CSV file. This writes nothing.
    """
    if metrics := api.evaluate(run, on, **reopening.settings()):
        print(results_table(metrics))


def report(run: Positional[Path], reopening: Reopening = Reopening()) -> None:
    """Rewrite a finished run's report.html, metrics.json and assignments.csv, with the names in its names.csv."""
    api.evaluate(run, **reopening.settings(), report=True)


def predict(
    run: Positional[Path],
    paths: Positional[list[Path]],
    out: Path,
    reject_below: float = 0.0,
    device: str = "auto",
    top_k: int = 1,
    reject_unfamiliar: float | None = None,
) -> None:
    """Classify files, and the images in folders at any depth, into a CSV file.

    Args:
        reject_below: Give no label where the confidence, from 0 to 1, is below this.
        top_k: Write this many labels for each image, the likeliest first.
        reject_unfamiliar: Give no label to an image that is unlike all the classes. This is the share, from 0 to 1,
            of new images of its own classes that are rejected too. None: 0.045 for a run on photos. 0 turns it off.
    """
    from comex_fast.jobs.predict import predict

    predict(run, paths, out, device, reject_below, top_k, reject_unfamiliar)


def review(run: Positional[Path], port: int = 0, browser: bool = True) -> None:
    """Serve the review page on this machine only, until Ctrl-C. Each action is saved at once.

    Args:
        port: 0 takes a free one.
        browser: Open the page in the default browser.
    """
    from comex_fast.jobs.review import serve

    serve(run, port, browser)


def refine(run: Positional[Path], add: tuple[Path, ...] = (), device: str = "auto") -> None:
    """Apply a run's names.csv and corrections.csv, and fit its classifier again from stored features.

    Args:
        add: New photos, as files or folders at any depth.
        device: Where the new photos are encoded.
    """
    api.refine(run, add, device)


def sort(run: Positional[Path], out: Path, link: bool = False) -> None:
    """Write OUT/<label>/<file> for each photo. Run again, it moves its own copies and touches nothing else.

    Args:
        link: Make symbolic links in place of copies.
    """
    api.sort(run, out, link)


def sweep(arguments: list[str]) -> None:

    defaults, arguments = _defaults(arguments)
    defaults = defaults.with_settings(report=False)

    def run(
        config: Config = defaults,
        seeds: tuple[int, ...] = (0, 1, 2),
        ablation: bool = False,
        grid: tuple[str, ...] = (),
        pretrain_each_seed: bool = False,
    ) -> None:
        """Train many runs under --out, and write their summaries there.

        Args:
            ablation: Run the paper's nine combinations of experts, regulariser and queue.
            grid: Try every combination of these values, as in: queue-size=100,500 queue-alpha=0.3,0.5
            pretrain_each_seed: Give each seed its own pretraining, instead of sharing the first one's.
        """
        config = _as_chosen(config, defaults, arguments)
        values = dict(_grid_axis(axis, config) for axis in grid)
        with _own_process(config):
            print(api.sweep(config, seeds, values, ablation=ablation, pretrain_each_seed=pretrain_each_seed).table)

    _parse(run, "sweep", arguments)


def export(run: Positional[Path], format: Literal["onnx", "encoder", "official"], out: Path) -> None:
    """Write a run in another program's format.

    Args:
        format: onnx: the predictor with its labels and preprocessing. encoder: a .pt2 file for torch.export.load.
            official: the ComEx code's state dict.
    """
    from comex_fast.jobs.export import export_encoder, export_official, export_onnx

    {"onnx": export_onnx, "encoder": export_encoder, "official": export_official}[format](run, out)


def pretrain(arguments: list[str]) -> None:
    config, checkpoint = official_cli.parse("pretrain", arguments)
    check_replaceable(checkpoint)
    with _own_process(config):
        from comex_fast.jobs.export import export_official
        from comex_fast.jobs.train import train

        train(config, only_pretrain=True)
    if os.environ.get("RANK", "0") == "0":
        export_official(config.run_folder, checkpoint)


def discover(arguments: list[str]) -> None:
    config, _ = official_cli.parse("discover", arguments)
    with _own_process(config):
        if metrics := api.train(config):
            print(results_table(metrics))


def cache(cache_dir: Path = Path(Execution.cache_dir), clear: bool = False) -> None:
    """Show what the cache holds.

    Args:
        clear: Empty it first. No run is harmed, but the next one reads and encodes its images again.
    """
    from comex_fast.jobs.cache import clear_cache, describe_cache

    if clear:
        clear_cache(cache_dir.expanduser())
    print(describe_cache(cache_dir.expanduser()))


def pack(
    source: Positional[Path],
    file: Positional[Path],
    size: int | None = None,
    pixels: bool = False,
    workers: int | None = None,
) -> None:
    """Write a data set's folder as one file, for `train --data-dir FILE`. The same command resumes.

    Args:
        size: Shrink each picture's shorter side to this. None keeps each file's own bytes.
        pixels: Store each picture's central square as raw pixels, which need no decoding.
        workers: Processes. None: one for each core.
    """
    from comex_fast.jobs.pack import pack

    print(pack(source, file, size, pixels, workers))


def doctor(device: str = "auto") -> None:
    """Print the environment and check each fast path. The exit status is 1 if one fails."""
    with _own_process(preset(device=device, backend="triton")):
        from comex_fast.jobs.doctor import examine

        examine(device)


COMMANDS: dict[str, tuple[Callable[..., None], str]] = {
    "train": (train, "Train or resume a run. This is the default command."),
    "review": (review, "Open a page to name, correct and refine a run on your own photos."),
    "refine": (refine, "Apply names.csv and corrections.csv, take in new photos, and train again in place."),
    "sort": (sort, "Copy or link a run's photos into a folder for each label."),
    "evaluate": (evaluate, "Score a finished run again."),
    "predict": (predict, "Classify image files with a finished run."),
    "report": (report, "Write a finished run's report.html again, with the names in its names.csv."),
    "sweep": (sweep, "Train several seeds, the paper's ablation or a grid, and summarise them."),
    "export": (export, "Write a run as an ONNX predictor, its encoder alone, or an official .cp file."),
    "pack": (pack, "Write a data set as one mapped file, to train from."),
    "cache": (cache, "Show the size of the feature store and the file indexes, or clear them."),
    "doctor": (doctor, "Check the kernels, compilation, graph capture and the decoders on this machine."),
    "pretrain": (pretrain, "Pretraining, with the flags of the official main_pretrain.py."),
    "discover": (discover, "Discovery, with the flags of the official main_discover.py."),
}
# These take the words as they were typed. For the others, tyro makes the flags from the function's parameters.
_PARSE_THEIR_OWN = (train, sweep, pretrain, discover)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] in (["-h"], ["--help"]):
        print(_overview())
        return 0
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "train"
    logger = logging.getLogger("comex_fast")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns above this, and refuses twice as many.
    try:
        if name not in COMMANDS:
            raise InputError(f"there is no command {name!r}; choose from {', '.join(COMMANDS)}")
        if any("\0" in word for word in arguments):
            raise InputError("an argument holds a NUL character")
        command, _ = COMMANDS[name]
        if command in _PARSE_THEIR_OWN:
            command(arguments)
        else:
            _parse(command, name, arguments)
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
    checks.check(config)
    with api.interpreting_where_asked(config):
        from comex_fast.machine.process import keep_freed_memory
        from comex_fast.machine.runtime import find_device

        if find_device(config.execution.device).type == "cpu":
            keep_freed_memory()
        yield


def _defaults(arguments: list[str]) -> tuple[Config, list[str]]:
    """The preset or the stored run that the flags change, and those flags."""
    parser = argparse.ArgumentParser(f"{PROGRAM} train", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path)
    stored, arguments = parser.parse_known_args(arguments)
    for name in (*NAMES, "data_dir", "labelled", "unlabelled"):
        parser.add_argument(*dict.fromkeys([flag(name), f"--{name}"]))
    chosen = {name: value for name, value in vars(parser.parse_known_args(arguments)[0]).items() if value is not None}
    if stored.config is None:
        return preset(chosen.pop("preset", None), **chosen), arguments
    from comex_fast.runs.folder import config_of, read_description

    description = read_description(stored.config / "config.json" if stored.config.is_dir() else stored.config)
    has_module = description["settings"]["encoder"].startswith(MODULE) and not any(
        word.partition("=")[0] == "--encoder" for word in arguments
    )
    if (
        code := [name for name in ("method", "extra_loss", "targets") if description.get(name)]
        + ["encoder"] * has_module
    ):
        raise InputError(
            f"--config {stored.config} is of a run that was given its own {' and '.join(code)} from Python, and code "
            "is not stored. Repeat it with comex_fast.train"
        )
    places = {
        name: description["settings"].get(name) for name in (*LOCATIONS, "encoder", "encoder_revision", "pretrained")
    }
    return config_of(description, requested=True).with_defaults(**places, out=None), arguments


def _as_chosen(parsed: Config, defaults: Config, arguments: list[str]) -> Config:
    """With a note of the settings that the flags gave, and with the defaults that follow from those."""
    words = {word.partition("=")[0].replace("_", "-") for word in arguments}
    settings = parsed.settings().items()
    return planned_again(
        defaults, **{name: value for name, value in settings if {flag(name), flag(f"no_{name}")} & words}
    )


def _grid_axis(axis: str, config: Config) -> tuple[str, list[Any]]:
    """`queue-size=100,500` as a setting and its values, each parsed as its flag would be."""
    name, _, values = axis.partition("=")
    name = name.replace("-", "_")
    settings = config.settings()
    if not values or name not in settings or name in ("seed", "out"):
        raise InputError(f"--grid {axis} is not SETTING=VALUE,VALUE for a setting other than seed and out")

    def parsed(value: str) -> Any:
        if name in NAMES:
            return value
        words = [flag(name), *value.split()]
        if isinstance(settings[name], bool) and value.lower() in ("true", "false"):
            words = [flag(name if value.lower() == "true" else f"no_{name}")]
        return tyro.cli(Config, default=config, args=words, config=(tyro.conf.OmitArgPrefixes,)).settings()[name]

    return name, list(dict.fromkeys(map(parsed, values.split(","))))


def _parse(run: Callable[..., None], command: str, arguments: list[str]) -> None:
    tyro.cli(run, prog=f"{PROGRAM} {command}", args=arguments, config=(tyro.conf.OmitArgPrefixes,))


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        f"usage: {PROGRAM} [COMMAND] [OPTIONS]\n\nNovel class discovery by the ComEx method.\n\n{commands}\n\n"
        f"Presets: {', '.join(PRESETS)}\n`{PROGRAM} COMMAND --help` lists a command's options."
    )


def _fail(message: object, status: int) -> int:
    print(f"{PROGRAM}: {message}", file=sys.stderr)
    return status
