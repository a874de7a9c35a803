"""What a Python caller may hand to a job beside its settings."""

from typing import Any, NamedTuple

from torch import nn

from comex_fast.config import DATASET, MODULE, Config
from comex_fast.data.datasets import Datasets
from comex_fast.errors import InputError
from comex_fast.method.objective import ExtraLoss


class Given(NamedTuple):
    datasets: Datasets = Datasets()
    encoder: nn.Module | None = None
    extra_loss: ExtraLoss | None = None

    def settings(self) -> dict[str, Any]:
        """The settings that stand for these objects in config.json."""
        settings: dict[str, Any] = {name: DATASET for name, own in self.datasets._asdict().items() if own is not None}
        if self.encoder is not None:
            settings["encoder"] = MODULE + type(self.encoder).__name__
        return settings

    def check_against(self, config: Config) -> None:
        for name in ("labelled", "unlabelled"):
            if getattr(config.data, name) == DATASET and getattr(self.datasets, name) is None:
                raise InputError(f"this run's {name} images came from Python; pass them again as {name}=...")
        if self.datasets.truth is not None and self.datasets.unlabelled is None:
            raise InputError("a list as truth needs a list or Dataset as unlabelled")
