"""A run's files: their names, their format version, and who may write them."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

import filelock
import safetensors.torch
import torch
from torch import Tensor

from comex_fast.config import Config, flag
from comex_fast.discovery.familiarity import Familiarity
from comex_fast.discovery.survey import Survey
from comex_fast.encoders.from_scratch import FROM_SCRATCH
from comex_fast.errors import InputError, TrainingError
from comex_fast.files import PARTIAL_SUFFIX, read_json, replacing, write_json
from comex_fast.method.model import Model
from comex_fast.runs.ledger import Ledger
from comex_fast.runs.manifest import Manifest
from comex_fast.runs.pile import Pile, Refinement

FORMAT = 1
Stored = TypeVar("Stored")
_PACKAGES = ("comex-fast", "torch", "torchvision", "triton", "numpy", "pillow", "timm", "transformers")
# The images may move; the manifest says what they are.
_LOCATIONS = ("data_dir", "download", "labelled", "unlabelled", "truth")
_PATHS = ("data_dir", "labelled", "unlabelled", "truth", "encoder")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.manifest = self.path / "images.safetensors"
        self.checkpoint = self.path / "checkpoint.pt"
        self.pretrained = self.path / "pretrained.safetensors"
        self.kmeans = self.path / "kmeans.safetensors"
        self.survey = self.path / "survey.safetensors"
        self.familiarity = self.path / "familiarity.safetensors"
        self.model = self.path / "model.safetensors"
        self.pile = self.path / "pile.safetensors"
        self.refinement = self.path / "refinement.safetensors"
        self.corrections = self.path / "corrections.csv"
        self.cost = self.path / "cost.json"
        self.metrics = self.path / "metrics.json"
        self.assignments = self.path / "assignments.csv"
        self.skipped = self.path / "skipped.csv"
        self.names = self.path / "names.csv"
        self.report = self.path / "report.html"
        self.log = self.path / "log.jsonl"

    def __str__(self) -> str:
        return str(self.path)

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.cost)

    @contextmanager
    def locked(self, is_writer: bool = True) -> Iterator[None]:
        """Create the folder and keep other processes from writing it. The lock ends with its process."""
        if not is_writer:  # The first rank holds it for all.
            yield
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is writing {self.path}; wait for it or choose another --out") from None
        with held:
            for abandoned in self.path.glob(f".*{PARTIAL_SUFFIX}"):
                abandoned.unlink()
            yield

    def check_settings(self, config: Config) -> None:
        """Refuse to write over other files, or to continue a run under settings that would change its result."""
        _check_place(self.config, self.path)
        if not self.config.exists():
            # A checkpoint is checked when it is read, before anything replaces it.
            if foreign := [own.name for own in vars(self).values() if own.is_file() and own != self.checkpoint]:
                raise InputError(f"{self.path} is no run folder, and a run would replace its {', '.join(foreign)}")
            return
        stored, free = self.read_config().settings(), {*vars(config.execution), *_LOCATIONS}
        requested = self.read_config(requested=True).settings()
        changes = [
            f"{flag(name)} was {requested[name]}, is now {value}"
            for name, value in config.settings().items()
            if name not in free and value not in (stored[name], requested[name])
        ]
        if changes:
            raise InputError(f"{self.path} holds a run with other settings: {'; '.join(changes)}. Choose another --out")

    def check_images(self, trained_on: Manifest, now: Manifest, *, in_order: bool = True) -> None:
        if not trained_on.trains_like(now, in_order):
            raise InputError(
                f"the training images are not those that {self.path} was trained on: {trained_on.changes(now)}. "
                "Choose another --out"
            )

    def write_manifest(self, manifest: Manifest) -> None:
        write_tensors(self.manifest, {name: torch.from_numpy(part) for name, part in manifest.as_arrays().items()})

    def read_manifest(self) -> Manifest | None:
        return _read_own(
            self.manifest, lambda tensors: Manifest.from_arrays({name: part.numpy() for name, part in tensors.items()})
        )

    def rename_classes(self, names: list[str]) -> None:
        write_json(self.config, self.read_description() | {"base_classes": names})

    def describe(self, requested: Config, resolved: Config, **facts: Any) -> None:
        """Write config.json. `facts` hold what each `auto` of the execution settings turned out to mean."""
        settings = resolved.settings()
        for name in _PATHS:  # Later commands may start in another folder.
            if (
                settings[name]
                and (name != "encoder" or settings[name] not in FROM_SCRATCH)
                and Path(settings[name]).expanduser().exists()
            ):
                settings[name] = str(Path(settings[name]).expanduser().absolute())
        asked = {name: value for name, value in requested.settings().items() if value != settings[name]}
        content = {"settings": settings, "requested": asked, **facts, "versions": package_versions()}
        write_json(self.config, {"format": FORMAT, **content})

    def read_description(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no config.json")
        return _check_format(read_json(self.config), self.config, "settings", "base_classes", "data_fingerprint")

    def read_config(self, *, requested: bool = False) -> Config:
        """With the class counts that the run found and absolute paths, or as they were `requested`."""
        description = self.read_description()
        return Config().with_settings(
            **description["settings"] | (description.get("requested", {}) if requested else {})
        )

    def check_output(self, out: Path) -> None:
        """Refuse a command's --out where writing would fail at the end, or would destroy part of this run."""
        if out.is_dir():
            raise InputError(f"--out {out} is a folder; name a file")
        _check_place(out, out)
        if out.resolve() in (own.resolve() for own in vars(self).values()):
            raise InputError(f"--out {out} is one of the run's own files; choose another name")

    def check_finished(self) -> None:
        if not self.model.exists():
            raise InputError(f"{self.path} has not finished discovery; run its train command again to resume")

    def load_model(self, model: Model) -> None:
        """With the classifier of the last refinement, if there has been one."""
        _load_weights(model, self.model, model.state_dict().keys())
        if refinement := self.read_refinement():
            model.readout = refinement.readout.to(model.device)

    def count_clusters(self) -> int:
        """Refinements add clusters, and never take a number back."""
        base, novel = self.read_config().data.classes
        refinement = self.read_refinement()
        return len(refinement.labels) - base if refinement else novel

    def read_pile(self) -> Pile | None:
        return _read_own(self.pile, Pile.from_tensors)

    def read_refinement(self) -> Refinement | None:
        return _read_own(self.refinement, Refinement.from_tensors)

    def load_pretraining(self, model: Model) -> None:
        _load_weights(model, self.pretrained, model.pretrained_state().keys())

    def write_survey(self, survey: Survey) -> None:
        write_tensors(self.survey, {name: torch.as_tensor(value) for name, value in survey._asdict().items()})

    def read_survey(self) -> Survey | None:
        if not self.survey.exists():
            return None
        stored = read_tensors(self.survey)
        if stored.keys() != set(Survey._fields):
            raise InputError(f"{self.survey} was not written by comex-fast")
        values: dict[str, Any] = {name: part.numpy() if part.ndim else part.item() for name, part in stored.items()}
        return Survey(**values)

    def read_familiarity(self) -> Familiarity | None:
        return _read_own(self.familiarity, lambda tensors: Familiarity(**tensors))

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
        return _check_format(read_torch_file(self.checkpoint), self.checkpoint, "phase", "step")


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


def _read_own(path: Path, build: Callable[[dict[str, Tensor]], Stored]) -> Stored | None:
    if not path.exists():
        return None
    try:
        return build(read_tensors(path))
    except (KeyError, TypeError):
        raise InputError(f"{path} was not written by comex-fast") from None


def _check_place(file: Path, out: Path) -> None:
    if not next(folder for folder in file.absolute().parents if folder.exists()).is_dir():
        raise InputError(f"--out {out} cannot be written, because a file is in its way")


def _load_weights(model: Model, path: Path, names: Iterable[str]) -> None:
    stored, own = read_tensors(path), model.state_dict()
    for name in sorted({*names, *stored}):
        if name not in stored or name not in own or stored[name].shape != own[name].shape:
            raise InputError(f"{path} is from a run with other classes or another model: they differ in {name}")
    model.load_state_dict(stored, strict=False)


def _check_format(content: Any, path: Path, *required: str) -> dict[str, Any]:
    if not (isinstance(content, dict) and isinstance(content.get("format"), int) and content.keys() >= set(required)):
        raise InputError(f"{path} was not written by comex-fast")
    if content["format"] > FORMAT:
        raise InputError(f"{path} has format {content['format']}, and this comex-fast reads up to {FORMAT}: upgrade it")
    return content
