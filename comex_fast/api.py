"""The jobs of the command line, for Python."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from comex_fast import limits
from comex_fast.config import Config

if TYPE_CHECKING:
    from comex_fast.inference.classifier import Classifier


def train(config: Config) -> dict[str, Any]:
    """Train or resume the run that `config` describes, and return its metrics.

    Under torchrun, only the first rank gets the metrics; the others get an empty dict.
    """
    prepare_process(config)
    from comex_fast.jobs.train import train

    return train(config)


def evaluate(run: str | Path, **settings: Any) -> dict[str, Any]:
    """Score a finished run again and return its metrics.

    `settings` may say where the images are now, give a `truth`, choose a `device`, or ask for the page with `report`.
    """
    from comex_fast.jobs.evaluate import evaluate

    return evaluate(run, **settings)


def load(run: str | Path, device: str = "cpu") -> "Classifier":
    """A finished run's classifier: `load(run).predict(image)`."""
    from comex_fast.inference.classifier import Classifier

    return Classifier(run, device)


def prepare_process(config: Config) -> None:
    """Check the settings, and turn Triton's interpreter on where they ask for it.

    Triton reads that switch when it is first imported, and torchvision imports it, so this comes before any job.
    """
    limits.check(config)
    if config.execution.backend == "triton" and "triton" not in sys.modules:
        import torch

        if config.execution.device == "cpu" or not torch.cuda.is_available():
            os.environ["TRITON_INTERPRET"] = "1"
