"""The labels that a pretraining has seen. They are noted in its file, and a run that may not see them is refused."""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from torch import Tensor

from comex_fast.data.task import Task
from comex_fast.errors import InputError, some_of
from comex_fast.runs.folder import RunFolder, read_torch_file, weights_file
from comex_fast.runs.manifest import Manifest

_KEY = "comex-fast labels"


class SeenLabels(NamedTuple):
    base_classes: list[str]
    labelled_share: float

    @classmethod
    def of_run(cls, run: RunFolder) -> Self:
        return cls(run.read_description()["base_classes"], run.read_config().data.labelled_share)

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(self._asdict())}

    def noted_in(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """For a .cp file. `load_state_dict` passes over this place, which torch keeps for each module's version."""
        noted: Any = OrderedDict(state)
        noted._metadata = self.as_metadata()
        return noted


def run_holding(file: Path) -> RunFolder | None:
    """The run of which these weights are a part, if any."""
    run = RunFolder(file.parent)
    return run if run.config.is_file() and file in run.files() else None


def check_pretraining(source: str, task: Task, labelled_share: float) -> None:
    """A file from the official code notes nothing, and passes."""
    file = weights_file(source)
    run = run_holding(file)
    if (seen := SeenLabels.of_run(run) if run else _noted(file)) is None:
        return
    theirs, ours = run.read_manifest() if run else None, Manifest.of(task)
    advice = "Its labels would leak into this run. Leave out --pretrained, or give one with the same labels"
    # A class is known by its images first, since its folder may have been renamed.
    if seen.base_classes != task.base_names and not (theirs and _labels(theirs) == _labels(ours)):
        others = [name for name in seen.base_classes if name not in task.base_names] or seen.base_classes
        raise InputError(f"--pretrained {source} has other base classes, or another order: {some_of(others)}. {advice}")
    if seen.labelled_share > labelled_share:
        raise InputError(f"--pretrained {source} has --labelled-share {seen.labelled_share:g}. {advice}")
    if theirs:
        hidden = np.setdiff1d(ours.digests[ours.roles < 0], ours.digests[ours.roles >= 0])
        # A data set may hold a picture twice, and the pretraining may have had both.
        hidden = np.setdiff1d(hidden, theirs.digests[theirs.roles < 0])
        if count := int(np.isin(hidden, theirs.digests[theirs.roles >= 0]).sum()):
            raise InputError(f"--pretrained {source} had the labels of {count:,} images that have none here. {advice}")


def _labels(manifest: Manifest) -> set[tuple[int, int]]:
    return {pair for pair in zip(manifest.digests.tolist(), manifest.roles.tolist(), strict=True) if pair[1] >= 0}


def _noted(file: Path) -> SeenLabels | None:
    """`load_pretrained` says what is wrong with a file that cannot be read."""
    if not file.is_file():
        return None
    if file.suffix != ".safetensors":
        metadata = getattr(read_torch_file(file), "_metadata", {})
    else:
        try:
            with safe_open(file, "pt") as stored:
                metadata = stored.metadata() or {}
        except SafetensorError:
            return None
    return SeenLabels(**json.loads(metadata[_KEY])) if _KEY in metadata else None
