"""The jobs of the command line, for Python. Each leaves the process as it found it."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from comex_fast import limits
from comex_fast.config import Config
from comex_fast.errors import InputError
from comex_fast.presets import preset

if TYPE_CHECKING:
    from torch import Tensor, nn

    from comex_fast.inference.classifier import Classifier
    from comex_fast.jobs.given import Given
    from comex_fast.method.objective import ExtraLoss
    from comex_fast.review.questions import Question
    from comex_fast.review.reviewing import Review


def train(
    config: Config,
    *,
    labelled: Any = None,
    unlabelled: Any = None,
    truth: Any = None,
    encoder: "str | nn.Module | None" = None,
    extra_loss: "ExtraLoss | None" = None,
) -> dict[str, Any]:
    """Train or resume the run that `config` describes, and return its metrics.

    Args:
        labelled: A Dataset of (picture, label), or a path as for the setting. All of its classes are used.
        unlabelled: A Dataset of pictures, or a folder. Any labels in it are ignored.
        truth: A label for each of `unlabelled`'s items, or a path as for the setting. It is only scored against.
        encoder: A name, or a module from [B, 3, S, S] to [B, D], which is trained in place.
        extra_loss: A function from a step's `Batch` to a scalar, which is added to discovery's loss.

    Under torchrun, only the first rank gets the metrics; the others get an empty dict.
    """
    if extra_loss is not None and not callable(extra_loss):
        raise InputError(f"extra_loss must be a function, not {type(extra_loss).__name__}")
    with interpreting_where_asked(config):
        from comex_fast.encoders.own_module import borrowed
        from comex_fast.jobs.train import train

        settings, given = _sorted_out(labelled=labelled, unlabelled=unlabelled, truth=truth, encoder=encoder)
        if labelled is not None:
            settings["num_base_classes"] = None
        config = config.with_settings(**settings)
        limits.check(config)
        with borrowed(given.encoder):
            return train(config, given._replace(extra_loss=extra_loss))


def evaluate(run: str | Path, **settings: Any) -> dict[str, Any]:
    """Score a finished run again and return its metrics.

    `settings` may say where the images are now, give a `truth`, choose a `device`, or ask for the page with `report`.
    A run that was given Datasets or a module needs them again, as `train` took them.
    """
    from comex_fast.jobs.evaluate import evaluate
    from comex_fast.runs.folder import RunFolder

    objects = {name: settings[name] for name in ("labelled", "unlabelled", "truth", "encoder") if name in settings}
    standing_in, given = _sorted_out(**objects)
    return evaluate(RunFolder(run), settings | standing_in, given)


def load(run: str | Path, device: str = "cpu", *, encoder: "nn.Module | None" = None) -> "Classifier":
    """A finished run's classifier: `load(run).predict(image)`.

    A run that was given a module needs one of the same architecture. A copy of it gets the run's weights.
    """
    from comex_fast.inference.classifier import Classifier

    return Classifier(run, device, encoder)


def open_review(run: str | Path) -> "Review":
    """A run on your own photos, to ask, answer and correct as the review page does."""
    from comex_fast.jobs.refine import open_review

    return open_review(run)


def questions(run: str | Path, count: int = 20) -> "list[Question]":
    """What the review page would ask next, the most useful first."""
    return open_review(run).questions(count)


def refine(run: str | Path, add: str | Path | Iterable[str | Path] = (), device: str = "auto") -> dict[str, Any]:
    """Apply the run's names.csv and corrections.csv, take in the photos at `add`, and return the new metrics."""
    from comex_fast.jobs.refine import refine

    paths = [add] if isinstance(add, str | os.PathLike) else add
    return refine(run, [Path(path).expanduser() for path in paths], device)


def sort(run: str | Path, out: str | Path, link: bool = False) -> dict[str, int]:
    """Copy or link the run's photos to `out/<label>/<file>`, and return the number in each folder."""
    from comex_fast.jobs.sort import sort

    return sort(run, Path(out).expanduser(), link)


def embed(
    images: Any,
    encoder: "str | nn.Module | None" = None,
    image_size: int | None = None,
    cache_dir: str | Path | None = None,
    **settings: Any,
) -> "Tensor":
    """A frozen encoder's features of paths, PIL images, a Dataset or a folder, as float32 [N, D] on the CPU.

    Only the pictures that the feature store lacks are encoded. The defaults are those of the `frozen` preset, whose
    runs share the same records. `settings` may change others, such as `device`, `precision`, `mean` and `std`.
    """
    from comex_fast.encoders.own_module import borrowed
    from comex_fast.jobs.embed import embed

    chosen, given = _sorted_out(encoder=encoder)
    chosen |= {
        name: value for name, value in (("image_size", image_size), ("cache_dir", cache_dir)) if value is not None
    }
    config = preset("frozen", **settings | chosen)
    limits.check(config)
    with borrowed(given.encoder):
        return embed(images, config, given.encoder)


@contextmanager
def interpreting_where_asked(config: Config) -> Iterator[None]:
    """Turn Triton's interpreter on for `--backend triton` without a GPU.

    Triton reads that switch when it is first imported, and torchvision imports it, so this comes before any job.
    """
    if config.execution.backend != "triton" or "TRITON_INTERPRET" in os.environ or not _can_interpret(config):
        yield
        return
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        yield
    finally:
        del os.environ["TRITON_INTERPRET"]


def _can_interpret(config: Config) -> bool:
    import torch

    if config.execution.device != "cpu" and torch.cuda.is_available():
        return False
    if "triton" not in sys.modules:
        return True
    from comex_kernels.backends import triton_is_interpreted

    return triton_is_interpreted()


def _sorted_out(**arguments: Any) -> "tuple[dict[str, Any], Given]":
    """Names and paths as settings, and the other arguments as the objects that a job is given."""
    from torch import nn

    from comex_fast.data.datasets import Datasets
    from comex_fast.jobs.given import Given

    settings = {name: value for name, value in arguments.items() if isinstance(value, str | os.PathLike)}
    objects = {name: value for name, value in arguments.items() if name not in settings}
    module = objects.pop("encoder", None)
    if not (module is None or isinstance(module, nn.Module)):
        raise InputError(f"encoder must be a name or an nn.Module, not {type(module).__name__}")
    given = Given(Datasets(**objects), module)
    return settings | given.settings(), given
