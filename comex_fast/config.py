"""A run's configuration, and how it follows from a preset and from what was asked for."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self, get_args

from tyro.conf import Suppress

from comex_fast.errors import InputError
from comex_fast.methods import catalogue
from comex_fast.methods.catalogue import Objective
from comex_fast.settings import presets
from comex_fast.settings.bounds import Detail
from comex_fast.settings.groups import Architecture, Augmentation, Data, Execution, Prediction, Preprocessing, Schedule

NAMES = ("preset", "recipe", "method")
"""These say where a configuration's defaults come from."""
_UNGROUPED = (*NAMES, "own_method")


@dataclass(frozen=True)
class Config:
    """Train a classifier for labelled base classes and unlabelled novel ones."""

    preset: str = "cifar10"
    """Where the other defaults come from. `comex-fast train --preset NAME --help` shows them."""
    recipe: str = "paper"
    """A set of changes to the preset: paper, best, fast or uno-v2; tuned or last-blocks for frozen."""
    method: catalogue.Name = catalogue.USUAL
    """On your own photos, asking for a method makes its heads answer."""
    own_method: Detail[str | None] = None
    """The name of a Python caller's class, which has `method`'s experts and defaults."""
    data: Data = Data()
    preprocessing: Preprocessing = Preprocessing()
    augmentation: Augmentation = Augmentation()
    architecture: Architecture = Architecture()
    objective: Objective = Objective()
    prediction: Prediction = Prediction()
    schedule: Schedule = Schedule()
    execution: Execution = Execution()

    chosen = frozenset[str]()
    """The settings that were asked for by name. The others are defaults, which a run that resumes takes from before."""

    def settings(self) -> dict[str, Any]:
        """Every setting by its name."""
        own = (field for part in (self, *self.groups().values()) for field in fields(part))
        details = {field.name for field in own if Suppress in get_args(field.type)}
        return {name: value for name, value in self.values().items() if name not in details}

    def values(self) -> dict[str, Any]:
        """The settings, and the details that the preset and the recipe have fixed."""
        names = {name: getattr(self, name) for name in _UNGROUPED}
        return names | {name: value for group in self.groups().values() for name, value in asdict(group).items()}

    def groups(self) -> dict[str, Any]:
        return {name: group for name, group in vars(self).items() if name not in (*_UNGROUPED, "chosen")}

    def with_settings(self, **settings: Any) -> "Config":
        """A copy with these settings changed. Another preset, recipe or method brings its defaults for the others."""
        asks_method = "method" in settings.keys() - self.chosen  # Asking for it makes its heads answer.
        if asks_method or any(settings[name] != getattr(self, name) for name in settings.keys() & NAMES):
            return planned_again(self, **settings)
        counts_base = "num_base_classes" in settings and not settings.get("base_classes", self.data.base_classes)
        if "num_novel_classes" in settings or (counts_base and settings["num_base_classes"] is not None):
            settings.setdefault("all_classes", False)
        changed = self.with_defaults(**settings).marking(self.chosen | settings.keys())
        is_large = isinstance(changed.preprocessing.image_size, int) and not changed.preprocessing.is_small
        if is_large and settings.keys() & {"image_size", "treat_as_large"}:  # Only resident images shift and rotate.
            fitting: dict[str, Any] = {"pad_prob": 0.0, "rotate": 0.0}
            if changed.architecture.encoder == "convnet":  # It has features for each position, which would fill memory.
                fitting["encoder"] = "smallnet"
            return changed.with_defaults(**{name: fitting[name] for name in fitting.keys() - changed.chosen})
        return changed

    def with_defaults(self, **settings: Any) -> Self:
        """A copy with these values, which do not count as chosen. Lists become tuples, so values from JSON work."""
        if unknown := settings.keys() - self.values().keys():
            raise InputError(f"unknown settings: {', '.join(sorted(unknown))}")
        values = {name: _plain(value) for name, value in settings.items()}
        groups = {
            title: replace(group, **{name: values[name] for name in values.keys() & vars(group).keys()})
            for title, group in self.groups().items()
        }
        names = {name: values[name] for name in values.keys() & _UNGROUPED}
        return replace(self, **groups, **names).marking(self.chosen)

    def marking(self, chosen: Iterable[str]) -> Self:
        """A copy in which these settings count as chosen."""
        marked = replace(self)
        object.__setattr__(marked, "chosen", frozenset(chosen))
        return marked

    @property
    def has_heads(self) -> bool:
        """Whether the method's heads answer."""
        return self.prediction.labels_from == "heads"

    @property
    def trains(self) -> bool:
        """With a frozen encoder and the survey's labels, no step of training would change an answer."""
        return self.has_heads or not self.architecture.frozen_views

    @property
    def view_size(self) -> int:
        return self.schedule.view_size or self.preprocessing.image_size

    @property
    def trains_on_images(self) -> bool:
        """Whether a step runs the whole encoder, and does not start from stored features or tokens."""
        return not (self.architecture.frozen_views or self.architecture.token_views)

    @property
    def has_mixed_pile(self) -> bool:
        """Whether unlabelled images may belong to known classes."""
        return self.objective.survey or self.data.labelled_share < 1

    @property
    def surveys(self) -> bool:
        """Whether a survey tells the known classes and the number of new ones, to the training or as the answer."""
        return self.has_mixed_pile or self.data.num_novel_classes == "auto" or not self.has_heads

    @property
    def is_open(self) -> bool:
        """Whether an image may be of no class, and the number of new classes may change."""
        return self.surveys or bool(self.data.labelled)

    @property
    def made_by(self) -> dict[str, str]:
        """What a table says of the run that made its figures."""
        method = (self.own_method or self.method) if self.trains else "none"
        return {"method": method, "recipe": self.recipe, "labels_from": self.prediction.labels_from}

    @property
    def cache_folder(self) -> Path:
        return Path(self.execution.cache_dir).expanduser()

    @property
    def run_folder(self) -> str:
        return self.execution.out or f"runs/{self.preset}-seed{self.schedule.seed}"


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value)
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def preset(name: str | None = None, *, recipe: str | None = None, method: str | None = None, **settings: Any) -> Config:
    """A preset's configuration, with any settings changed: `preset("cifar10", data_dir="data", epochs=20)`.

    Without a name it is small for a `data_dir` or the fast recipe, frozen for `labelled` photos, and else digits.
    """
    asked = {title for title, value in (("recipe", recipe), ("method", method)) if value}
    defaults = presets.defaults(name, recipe, method, settings)
    return Config().with_defaults(**defaults).marking(asked).with_settings(**settings)


def chosen_settings(config: Config) -> dict[str, Any]:
    """Those that were asked for by name, and any others that are not the preset's own, as in a Config built by hand."""
    values = config.values()
    chosen = {name: values[name] for name in config.chosen - {*NAMES}}
    is_asked = "method" in config.chosen or config.method != presets.own_method(config.preset, config.recipe)
    method: dict[str, Any] = {"method": config.method} if is_asked else {}
    plain = preset(config.preset, recipe=config.recipe, **method, **chosen).values()
    return chosen | method | {name: value for name, value in values.items() if value != plain[name]}


def planned_again(config: Config, **settings: Any) -> Config:
    """As if these settings had been asked for in the first place, with the defaults that follow from them."""
    asked = chosen_settings(config) | settings
    name = asked.pop("preset", config.preset)
    if name == config.preset:
        asked.setdefault("recipe", config.recipe)
    return preset(name, **asked)
