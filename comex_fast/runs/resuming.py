"""Which settings a run goes on with, and which changes it refuses."""

import logging

from comex_fast.config import NAMES, Config, chosen_settings
from comex_fast.errors import InputError
from comex_fast.io.files import check_place
from comex_fast.runs.folder import RunFolder, read_tensors, weights_file
from comex_fast.settings.fast_recipe import PLANNED
from comex_fast.settings.groups import LOCATIONS, Execution, flag

logger = logging.getLogger(__name__)
_FREE = {*vars(Execution()), *LOCATIONS, "download", "all_classes"}


def as_begun(run: RunFolder, requested: Config) -> Config:
    """With the run's stored value for each setting that nobody chose, so that no new default changes it."""
    if not run.config.is_file():
        return requested
    begun = run.read_config(requested=True)
    stored = begun.values() | {"encoder_revision": run.read_config().architecture.encoder_revision}
    if any(getattr(begun, name) != getattr(requested, name) for name in NAMES):
        return requested
    if (lost := run.read_description().get("lost_terms")) and not run.model.exists():
        logger.warning("%s goes on without %s, which this release does not have", run, ", ".join(map(flag, lost)))
    chosen = chosen_settings(requested).keys() | begun.chosen
    if "method" in chosen and run.read_description()["format"] > 1:  # It may have chosen who answers.
        chosen.add("labels_from")
    return requested.with_defaults(**{name: stored[name] for name in stored.keys() - chosen - _FREE})


def as_planned(run: RunFolder, requested: Config) -> Config:
    """With what the run settled before its first stage, whatever the recipe would choose today."""
    stored = run.read_config().values()
    return requested.with_defaults(**{name: stored[name] for name in PLANNED})


def check_settings(run: RunFolder, config: Config) -> None:
    """Refuse to write over other files, or to continue a run under settings that would change its result."""
    check_place(run.config)
    if not run.config.exists():
        # A checkpoint is checked when it is read, before anything replaces it.
        if foreign := [own.name for own in run.files() if own.is_file() and own != run.checkpoint]:
            raise InputError(f"{run} is no run folder, and a run would replace its {', '.join(foreign)}")
        return
    stored, requested = run.read_config().values(), run.read_config(requested=True).values()
    free = _FREE | {"pretrained"} if _has_same_pretraining(run, config) and stored["pretrained"] else _FREE
    changes = [
        f"{flag(name)} was {requested[name]}, is now {value}"
        for name, value in config.values().items()
        if name not in free and value not in (stored[name], requested[name])
    ]
    if changes:
        raise InputError(f"{run} holds a run with other settings: {'; '.join(changes)}. Choose another --out")


def _has_same_pretraining(run: RunFolder, config: Config) -> bool:
    """The run that it started from may move too."""
    if not config.architecture.pretrained:
        return False
    source = weights_file(config.architecture.pretrained)
    if not (source.is_file() and run.pretrained.exists()):
        return source.is_file()
    theirs, own = read_tensors(source) if source.suffix == ".safetensors" else {}, read_tensors(run.pretrained)
    return theirs.keys() == own.keys() and all(theirs[name].equal(own[name]) for name in own)
