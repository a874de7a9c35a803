"""The jobs of the command line, for Python. Each leaves the process as it found it."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from comex_fast.config import Config, planned_again, preset
from comex_fast.errors import InputError
from comex_fast.settings import checks
from comex_fast.settings.groups import Execution

if TYPE_CHECKING:
    from torch import Tensor, nn

    from comex_fast.evaluation.summary import Summary
    from comex_fast.inference.classifier import Classifier
    from comex_fast.jobs.python_inputs import PythonInputs
    from comex_fast.methods.hooks import BatchFunction
    from comex_fast.methods.method import Method
    from comex_fast.review.questions import Question
    from comex_fast.review.reviewing import Review


def train(
    config: Config,
    *,
    labelled: Any = None,
    unlabelled: Any = None,
    truth: Any = None,
    encoder: "str | nn.Module | None" = None,
    method: "str | type[Method] | None" = None,
    extra_loss: "BatchFunction | None" = None,
    targets: "BatchFunction | None" = None,
) -> dict[str, Any]:
    """Train or resume the run that `config` describes, and return its metrics.

    Args:
        labelled: A Dataset of (picture, label), or a path as for the setting. All of its classes are used.
        unlabelled: A Dataset of pictures, or a folder. Any labels in it are ignored.
        truth: A label for each of `unlabelled`'s items, or a path as for the setting. It is only scored against.
        encoder: A name, or a module from [B, 3, S, S] to [B, D], which is trained in place.
        method: A name, or a subclass of `Method`.
        extra_loss: A function from a step's `Batch` to a scalar, which is added to discovery's loss.
        targets: A function from a step's `Batch` to the novel rows' clusters, in place of the method's pseudo-labels.

    Under torchrun, only the first rank gets the metrics; the others get an empty dict.
    """
    with interpreting_where_asked(config):
        from comex_fast.encoders.own_module import borrowed
        from comex_fast.jobs.train import train

        images = {"labelled": labelled, "unlabelled": unlabelled, "truth": truth}
        config, inputs = _with_objects(
            config, **images, encoder=encoder, method=method, extra_loss=extra_loss, targets=targets
        )
        with borrowed(inputs.encoder):
            return train(config, inputs)


def sweep(
    config: Config,
    seeds: Sequence[int] = (0, 1, 2),
    grid: Mapping[str, Sequence[Any]] | None = None,
    *,
    ablation: bool = False,
    pretrain_each_seed: bool = False,
    **objects: Any,
) -> "Summary":
    """Train each combination of the `grid`'s values with each seed under `out`, and write the summaries there.

    `objects` are the further arguments of `train`. Each run trains its own copy of a module. The grid's `method` takes
    classes beside names.
    """
    with interpreting_where_asked(config):
        from comex_fast.jobs.sweep import sweep, variants
        from comex_fast.methods.built_in import check_own

        values = {name: list(own) for name, own in (grid or {}).items()}
        for method in values.get("method", ()):
            if not isinstance(method, str):
                check_own(method)
        config, inputs = _with_objects(config, **objects)
        return sweep(config, seeds, variants(config, ablation, values), pretrain_each_seed, inputs)


def evaluate(run: str | Path, on: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Score a finished run again and return its metrics.

    `settings` may say where the images are now, give a `truth`, choose a `device`, or ask for the page with `report`.
    A run that was given Datasets or a module needs them again, as `train` took them.
    With `on`, a folder of class folders or a CSV file, it scores the run on those images instead, and writes nothing.
    """
    from comex_fast.jobs.evaluate import evaluate
    from comex_fast.runs.folder import RunFolder

    objects = {name: settings[name] for name in ("labelled", "unlabelled", "truth", "encoder") if name in settings}
    standing_in, inputs = _sorted_out(**objects)
    if on is not None:
        from comex_fast.jobs.evaluate_on import evaluate_on

        return evaluate_on(RunFolder(run), os.fspath(on), settings.get("device", "auto"), inputs.encoder)
    return evaluate(RunFolder(run), settings | standing_in, inputs)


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
    encoder: "str | Path | nn.Module | None" = None,
    image_size: int | None = None,
    cache_dir: str | Path | None = None,
    **settings: Any,
) -> "Tensor":
    """A frozen encoder's features of paths, PIL images, a Dataset or a folder, as float32 [N, D] on the CPU.

    Only the pictures that the feature store lacks are encoded. The defaults are those of the `frozen` preset, whose
    runs share the same records. `settings` may change others, such as `device`, `precision`, `mean` and `std`.
    The `encoder` may also be a finished run's folder, which brings its own preprocessing.
    """
    from comex_fast.encoders.own_module import borrowed
    from comex_fast.jobs.embed import embed
    from comex_fast.runs.folder import RunFolder

    chosen, inputs = _sorted_out(encoder=encoder)
    chosen |= {
        name: value for name, value in (("image_size", image_size), ("cache_dir", cache_dir)) if value is not None
    }
    run = RunFolder(encoder) if isinstance(encoder, str | os.PathLike) else None
    if run and run.model.exists() and (run.manifest.exists() or run.assignments.exists()):
        del chosen["encoder"]
        config = run.read_config().with_settings(**vars(Execution()) | settings | chosen)
    else:
        run, config = None, preset("frozen", **settings | chosen)
    checks.check(config)
    with borrowed(inputs.encoder):
        return embed(images, config, inputs.encoder, run)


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


def _with_objects(
    config: Config, extra_loss: Any = None, targets: Any = None, **objects: Any
) -> "tuple[Config, PythonInputs]":
    """The checked settings and inputs of a run that gets these arguments of `train`."""
    from comex_fast.methods.hooks import Hooks

    hooks = Hooks(extra_loss, targets)
    for name, function in hooks._asdict().items():
        if function is not None and not callable(function):
            raise InputError(f"{name} must be a function, not {type(function).__name__}")
    settings, inputs = _sorted_out(**objects)
    if objects.get("labelled") is not None:
        settings["num_base_classes"] = None
    if config.own_method and inputs.method is None:
        raise InputError(f"these settings are of the method {config.own_method}; pass its class as method=...")
    config = planned_again(config, **settings) if config.preset == "frozen" else config.with_settings(**settings)
    if hooks != Hooks() and "labels_from" not in config.chosen:  # They train the heads, so those answer.
        config = config.with_settings(labels_from="heads")
    if (hooks != Hooks() or inputs.method) and not config.trains:
        raise InputError(
            "method, extra_loss and targets would have no effect, because nothing trains; set labels_from='heads'"
        )
    checks.check(config)
    return config, inputs._replace(hooks=hooks)


def _sorted_out(**arguments: Any) -> "tuple[dict[str, Any], PythonInputs]":
    """Names and paths as settings, and the other arguments as the objects that a job is given."""
    from torch import nn

    from comex_fast.data.finding.datasets import Datasets
    from comex_fast.jobs.python_inputs import PythonInputs
    from comex_fast.methods.built_in import check_own

    settings = {name: value for name, value in arguments.items() if isinstance(value, str | os.PathLike)}
    objects = {name: value for name, value in arguments.items() if name not in settings}
    module = objects.pop("encoder", None)
    if not (module is None or isinstance(module, nn.Module)):
        raise InputError(f"encoder must be a name or an nn.Module, not {type(module).__name__}")
    if (method := objects.pop("method", None)) is not None:
        check_own(method)
    inputs = PythonInputs(Datasets(**objects), module, method)
    return settings | inputs.settings(), inputs
