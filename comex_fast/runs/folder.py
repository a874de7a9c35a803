"""A run's files: their names, their format version, and who may write them."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from comex_fast.config import Config, chosen_settings
from comex_fast.data.file_names import unpack_names
from comex_fast.discovery.survey import Survey
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.from_scratch import FROM_SCRATCH
from comex_fast.errors import InputError, TrainingError
from comex_fast.io.csv_input import PATH_COLUMN, read_table
from comex_fast.io.files import check_replaceable, exclusively, read_json, remove_abandoned, replacing, write_json
from comex_fast.machine.transfer import to_host
from comex_fast.methods.model import HEAD_PARTS, Model, ModelWithHeads, finished_model
from comex_fast.runs.journal import Journal
from comex_fast.runs.layer_names import under_names
from comex_fast.runs.ledger import Ledger
from comex_fast.runs.manifest import Manifest
from comex_fast.runs.old_settings import upgraded, upgraded_checkpoint
from comex_fast.runs.pile import Pile
from comex_fast.runs.provenance import provenance
from comex_fast.settings.groups import LOCATIONS

FORMAT = 2
Stored = TypeVar("Stored")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.json"
        self.manifest = self.path / "images.safetensors"
        self.checkpoint = self.path / "checkpoint.pt"
        self.pretrained = self.path / "pretrained.safetensors"
        self.kmeans = self.path / "kmeans.safetensors"
        self.first_clusters = self.path / "first-clusters.safetensors"
        self.first_survey = self.path / "first-survey.safetensors"
        self.survey = self.path / "survey.safetensors"
        self.model = self.path / "model.safetensors"
        self.pile = self.path / "pile.safetensors"
        self.added = self.path / "added.safetensors"
        self.held_out = self.path / "held-out.safetensors"
        self.classifier = self.path / "classifier.safetensors"
        self.journal_file = self.path / "journal.sqlite"
        self.corrections = self.path / "corrections.csv"
        self.guard = self.path / "guard.json"
        self.cost = self.path / "cost.json"
        self.metrics = self.path / "metrics.json"
        self.assignments = self.path / "assignments.csv"
        self.skipped = self.path / "skipped.csv"
        self.names = self.path / "names.csv"
        self.report = self.path / "report.html"
        self.log = self.path / "log.jsonl"
        self.old_familiarity = self.path / "familiarity.safetensors"
        self.old_refinement = self.path / "refinement.safetensors"
        self.journal = Journal(self.journal_file)
        self.ledger = Ledger(self.cost)

    def __str__(self) -> str:
        return str(self.path)

    def files(self) -> list[Path]:
        return [own for own in vars(self).values() if isinstance(own, Path)]

    @contextmanager
    def locked(self, is_writer: bool = True) -> Iterator[None]:
        """Create the folder and keep other processes from writing it. The lock ends with its process."""
        if not is_writer:  # The first rank holds it for all.
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        refusal = f"another process is writing {self.path}; wait for it or choose another --out"
        with exclusively(self.path / ".lock", refusal):
            remove_abandoned(self.path)
            yield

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
        write_json(self.config, read_json(self.config) | {"base_classes": names})

    def move_images(self, config: Config) -> None:
        """Record where the images are now."""
        stored, places = read_json(self.config), {name: getattr(config.data, name) for name in LOCATIONS}
        found = {name: Path(place).expanduser().absolute() for name, place in places.items() if place}
        moved = {name: str(path) for name, path in found.items() if path.exists()}
        if moved.items() - {name: stored["settings"].get(name) for name in moved}.items():
            write_json(self.config, stored | {"settings": stored["settings"] | moved})

    def describe(self, requested: Config, resolved: Config, **facts: Any) -> None:
        """Write config.json. `facts` hold what each `auto` of the execution settings turned out to mean."""
        settings = resolved.values()
        for name in (*LOCATIONS, "encoder", "pretrained"):  # Later commands may start in another folder.
            is_built_in = name == "encoder" and settings[name] in FROM_SCRATCH
            if settings[name] and not is_built_in and Path(settings[name]).expanduser().exists():
                settings[name] = str(Path(settings[name]).expanduser().absolute())
        asked = {name: value for name, value in requested.values().items() if value != settings[name]}
        content = {"settings": settings, "requested": asked, "chosen": sorted(chosen_settings(requested)), **facts}
        write_json(self.config, {"format": FORMAT, **content, **provenance()})

    def read_description(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no config.json")
        return read_description(self.config)

    def read_config(self, *, requested: bool = False) -> Config:
        """With the class counts that the run found and absolute paths, or as they were `requested`."""
        return config_of(self.read_description(), requested=requested)

    def check_output(self, out: Path) -> None:
        """Refuse a command's --out where writing would fail at the end, or would destroy a file."""
        if out.resolve() in (own.resolve() for own in self.files()):
            raise InputError(f"--out {out} is one of the run's own files; choose another name")
        check_replaceable(out)

    def check_finished(self) -> None:
        if not self.model.exists():
            raise InputError(f"{self.path} has not finished discovery; run its train command again to resume")

    def load_model(self, model: Model) -> None:
        # A run of format 1 kept heads that gave no answer.
        _load_weights(model, self.model, model.state_dict(), () if isinstance(model, ModelWithHeads) else HEAD_PARTS)

    def read_model_without_encoder(self, dim: int) -> Model:
        """All that turns features of this width into answers."""
        config = self.read_config()
        with torch.random.fork_rng([]):
            model = finished_model(Encoder(nn.Identity(), dim, config.preprocessing), config)
        _load_weights(model, self.model, model.state_dict(), ("encoder.", *(() if config.has_heads else HEAD_PARTS)))
        return model

    def load_pretraining(self, model: ModelWithHeads) -> None:
        _load_weights(model, self.pretrained, model.pretrained_state())

    def count_clusters(self) -> int:
        """A review and added photos bring more, and no number is ever taken back."""
        base, novel = self.read_config().data.classes
        return max(novel, self.journal.note("clusters", 0), len(self.read_refined_labels()) - base)

    def read_refined_labels(self) -> list[str]:
        """What each class was called when release 0.1 last refined the run. It is empty if that never did."""
        return _read_own(self.old_refinement, lambda tensors: unpack_names(tensors["labels"].numpy())) or []

    def read_skipped(self) -> dict[str, str]:
        rows = read_table(self.skipped, PATH_COLUMN, ("reason",)) if self.skipped.exists() else []
        return {path: reason for _, (path, reason) in rows}

    def read_pile(self) -> Pile | None:
        return _read_own(self.pile, Pile.from_tensors)

    def read_added(self) -> Pile | None:
        return _read_own(self.added, Pile.from_tensors)

    def write_pile(self, pile: Pile) -> None:
        """The added photos are stored twice, because no folder of the run would bring them back."""
        write_tensors(self.pile, pile.as_tensors())
        if pile.is_added.any():
            write_tensors(self.added, pile.take(pile.is_added).as_tensors())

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
        return upgraded_checkpoint(_check_format(read_torch_file(self.checkpoint), self.checkpoint, "phase", "step"))


def read_description(path: Path) -> dict[str, Any]:
    return upgraded(_check_format(read_json(path), path, "settings", "base_classes", "data_fingerprint"))


def config_of(description: dict[str, Any], *, requested: bool) -> Config:
    settings = description["settings"] | (description.get("requested", {}) if requested else {})
    return Config().with_defaults(**settings).marking(description.get("chosen", ()))


def write_survey(path: Path, survey: Survey) -> None:
    write_tensors(path, {"labels": torch.tensor(survey.labels), "novel_classes": torch.tensor(survey.novel_classes)})


def read_survey(path: Path) -> Survey | None:
    return _read_own(path, lambda tensors: Survey(tensors["labels"].numpy(), int(tensors["novel_classes"])))


def read_clusters(path: Path) -> np.ndarray | None:
    return _read_own(path, lambda tensors: tensors["clusters"].numpy())


def weights_file(source: str) -> Path:
    """The file that a `--pretrained` names, itself or by its run folder."""
    path = Path(source).expanduser()
    return RunFolder(path).pretrained if path.is_dir() else path


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    on_host = {name: tensor.contiguous() for name, tensor in to_host(dict(tensors)).items()}
    with replacing(path) as file:
        file.write(safetensors.torch.save(on_host, metadata))


def read_tensors(path: Path, passed_over: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """Those whose names do not start with any of `passed_over`."""
    try:
        with safetensors.safe_open(path, "pt") as stored:
            names = [name for name in stored.keys() if not name.startswith(passed_over)]  # noqa: SIM118 (it is no dict)
            return {name: stored.get_tensor(name).clone() for name in names}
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


def _load_weights(model: Model, path: Path, names: Iterable[str], passed_over: tuple[str, ...] = ()) -> None:
    own = model.state_dict()
    stored = under_names(read_tensors(path, passed_over), own)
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
