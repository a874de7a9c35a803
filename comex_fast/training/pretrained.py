"""Starts a run from weights that another run, or the official code, pretrained."""

import logging
from collections import Counter

from torch import Tensor

from comex_fast.errors import InputError
from comex_fast.methods.model import PRETRAINED_PARTS, ModelWithHeads
from comex_fast.methods.official_names import PRETRAINED_MODULES, comex_name, model_tensors
from comex_fast.runs.folder import read_tensors, read_torch_file, weights_file

logger = logging.getLogger(__name__)


def load_pretrained(model: ModelWithHeads, source: str) -> None:
    """Load a run folder's pretraining or a ComEx or UNO .cp file, and report what it held."""
    path = weights_file(source)
    if not path.is_file():
        raise InputError(f"--pretrained: there is no file {path}")
    if path.suffix == ".safetensors":
        stored, own = read_tensors(path), model.pretrained_state()
    else:
        content = read_torch_file(path)
        if not (isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values())):
            raise InputError(f"{path} is not a state dict of the official ComEx or UNO code")
        stored, own = {comex_name(str(name)): value for name, value in content.items()}, model_tensors(model)

    essential = [name for name in own if name.startswith(PRETRAINED_MODULES + PRETRAINED_PARTS)]
    for name in essential:
        if name not in stored and not name.endswith("num_batches_tracked"):
            raise InputError(f"{path} is not for this encoder and base classifier: it has no {name}")
    for name in sorted(own.keys() & stored.keys()):
        if own[name].shape != stored[name].shape:
            raise InputError(
                f"{path} is for other class counts or another model: {name} is {tuple(stored[name].shape)} there "
                f"and {tuple(own[name].shape)} here"
            )
    loaded = own.keys() & stored.keys()
    for name in loaded:
        own[name].copy_(stored[name])

    unused = {name for name in stored.keys() - loaded if not name.endswith("num_batches_tracked")}
    logger.info("Loaded from %s: %s", path, _modules(loaded))
    for what, names in ("Not in that file, so newly initialised", own.keys() - loaded), ("Not used", unused):
        if names:
            logger.info("%s: %s", what, _modules(names))


def _modules(names: set[str]) -> str:
    counts = Counter(name.partition(".")[0] for name in sorted(names))
    return ", ".join(f"{module} ({count} tensor{'s' * (count > 1)})" for module, count in counts.items())
