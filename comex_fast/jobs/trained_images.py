"""Recognises the images that a run has trained on, also where it had them in another form than as their files."""

from pathlib import Path

import numpy as np

from comex_fast.data.images import Images, pixel_digest
from comex_fast.data.pack import Pack
from comex_fast.data.packing import packed
from comex_fast.errors import InputError
from comex_fast.io.csv_input import PATH_COLUMN, read_table
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.manifest import UNLABELLED
from comex_fast.settings.groups import DATASET


def packing_of(pack: Pack | None) -> tuple[int, bool] | None:
    """The `--size` and `--pixels` that turn a file into what the pack holds."""
    return (pack.side, pack.pixels is not None) if pack else None


def are_trained_on(run: RunFolder, images: Images) -> np.ndarray:
    """For each of these readable files."""
    manifest, added = run.read_manifest(), run.read_added()
    trained = manifest.digests[manifest.roles >= UNLABELLED] if manifest else np.zeros(0, np.int64)
    trained = np.append(trained, added.digests) if added else trained
    is_trained = np.isin(images.digests, trained)

    data, others = run.read_config().data, np.flatnonzero(~is_trained).tolist()
    if packing := _packing(run):
        is_trained[others] = np.isin([packed(images.paths[row], *packing).digest for row in others], trained)
    elif DATASET in (data.labelled, data.unlabelled) or _first_path(run).startswith(("digits/", "cifar10")):
        is_trained[others] = np.isin([pixel_digest(np.asarray(images.read(row))) for row in others], trained)
    return is_trained


def _packing(run: RunFolder) -> tuple[int, bool] | None:
    description, place = run.read_description(), run.read_config().data.data_dir
    if "packing" in description or place is None:
        return description.get("packing")
    # Release 0.2 did not note it, so the pack itself must tell. Only a pack's images have such relative paths.
    if Path(place).is_file():
        return packing_of(Pack(Path(place)))
    if _first_path(run).startswith(("train/", "images/")):
        raise InputError(
            f"{run} trained on the pack {place}, which is needed to tell the images that it has seen. "
            f"Put it back, or say where it is with `comex-fast evaluate {run} --data-dir FILE`"
        )
    return None


def _first_path(run: RunFolder) -> str:
    rows = read_table(run.assignments, PATH_COLUMN) if run.assignments.exists() else []
    return rows[0][1][0] if rows else ""
