"""A run's files: their names, their format version, and who may write them."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
from torch import Tensor

from comex_fast.config import Config, flag
from comex_fast.errors import InputError, TrainingError
from comex_fast.files import PARTIAL_SUFFIX, read_json, replacing, write_json

FORMAT = 1
_PACKAGES = ("comex-fast", "torch", "torchvision", "triton", "numpy", "pillow", "timm", "transformers")
# The images may move; `describe` compares what they are instead.
_LOCATIONS = ("data_dir", "download")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.checkpoint = self.path / "checkpoint.pt"
        self.pretrained = self.path / "pretrained.safetensors"
        self.kmeans = self.path / "kmeans.safetensors"
        self.model = self.path / "model.safetensors"
        self.metrics = self.path / "metrics.json"
        self.assignments = self.path / "assignments.csv"
        self.skipped = self.path / "skipped.csv"
        self.log = self.path / "log.jsonl"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and keep other processes from writing it. The lock ends with its process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is writing {self.path}; wait for it or choose another --out") from None
        except (FileExistsError, NotADirectoryError):
            raise InputError(f"{self.path} cannot be a run folder, because a file is in its way") from None
        with held:
            for abandoned in self.path.glob(f".*{PARTIAL_SUFFIX}"):
                abandoned.unlink()
            yield

    def check_settings(self, config: Config) -> None:
        """Refuse to continue a run under settings that would change its result."""
        if not self.config.exists():
            return
        stored, free = self.read_config().settings(), {*vars(config.execution), *_LOCATIONS}
        changes = [
            f"{flag(name)} was {stored[name]}, is now {value}"
            for name, value in config.settings().items()
            if name not in free and stored[name] != value
        ]
        if changes:
            raise InputError(f"{self.path} holds a run with other settings: {'; '.join(changes)}. Choose another --out")

    def check_data(self, fingerprint: str) -> None:
        if self.config.exists() and self.read_description()["data_fingerprint"] != fingerprint:
            raise InputError(f"the training images are not those that {self.path} was trained on")

    def describe(self, config: Config, **facts: Any) -> None:
        """Write config.json: the settings, then `facts`, which hold what each `auto` turned out to mean."""
        write_json(
            self.config, {"format": FORMAT, "settings": config.settings(), **facts, "versions": package_versions()}
        )

    def read_description(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no config.json")
        return _check_format(read_json(self.config), self.config, "settings")

    def read_config(self) -> Config:
        return Config().with_settings(**self.read_description()["settings"])

    def read_model(self) -> dict[str, Tensor]:
        if not self.model.exists():
            raise InputError(f"{self.path} has not finished discovery; run its train command again to resume")
        return read_tensors(self.model)

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        try:
            with replacing(self.checkpoint) as file:
                torch.save({"format": FORMAT, **state}, file)
        except (OSError, RuntimeError) as error:  # torch.save wraps a failed write in a RuntimeError.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise TrainingError(f"cannot write {self.checkpoint}: {cause}. The last checkpoint is intact") from error

    def read_checkpoint(self) -> dict[str, Any] | None:
        if not self.checkpoint.exists():
            return None
        return _check_format(read_torch_file(self.checkpoint), self.checkpoint, "phase")


def package_versions() -> dict[str, str]:
    installed = {package.name.lower().replace("_", "-"): package.version for package in distributions()}
    return {name: installed[name] for name in sorted(installed) if name in _PACKAGES or "nvidia-dali" in name}


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with replacing(path) as file:
        file.write(safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def read_torch_file(path: Path) -> Any:
    """Load tensors and plain values only, so the file cannot run code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(f"{path} is damaged, or is not a checkpoint of tensors ({type(error).__name__})") from error


def _check_format(content: Any, path: Path, required: str) -> dict[str, Any]:
    if not (isinstance(content, dict) and isinstance(content.get("format"), int) and required in content):
        raise InputError(f"{path} was not written by comex-fast")
    if content["format"] > FORMAT:
        raise InputError(f"{path} has format {content['format']}, and this comex-fast reads up to {FORMAT}: upgrade it")
    return content
