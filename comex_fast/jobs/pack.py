"""`pack`: a data set as one mapped file. A journal beside the unfinished file lets the same command resume."""

import hashlib
import json
import os
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import IO

import joblib
import numpy as np
from PIL import Image
from tqdm import tqdm

from comex_fast.data.decoding.probing import Kind, probe
from comex_fast.data.file_names import pack_names
from comex_fast.data.finding.index import NO_CLASS_FOLDER
from comex_fast.data.finding.layouts import read_layout
from comex_fast.data.pack import CONTENT_START, LOOSE, RECORD, TEST, TRAIN, Tables, finish
from comex_fast.data.packing import pack_files, reason_for
from comex_fast.errors import InputError, some_of
from comex_fast.io.files import PARTIAL_SUFFIX, exclusively, keep_mode
from comex_fast.io.progress_bars import redraw_seconds
from comex_fast.jobs.pack_checks import check_replaces_nothing, check_request, check_room, check_trainable

_FILES_IN_A_TASK = 256
_BYTES_BETWEEN_SAVES = 1 << 24


def pack(source: Path, target: Path, size: int | None, as_pixels: bool, workers: int | None = None) -> str:
    source, target = source.expanduser().absolute(), target.expanduser().resolve()
    check_request(source, target, size, workers)
    layout = read_layout(source)
    parts = {TRAIN: layout.train, TEST: layout.test}
    listed = [(part, name, files()) for part, listings in parts.items() for name, files in listings.items()]
    paths = [path for _, _, own in listed for path in own]
    names = [path[len(str(source)) + 1 :] for path in paths + layout.loose]
    check_trainable(source, layout, listed)
    check_replaces_nothing(target, names)
    sizes = {probe(path)[:2] for path in paths[:: 1 + len(paths) // 200]} - {(0, 0)}
    if as_pixels and size is None:
        size = _own_side(sizes)

    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished, journal = (target.with_name(f".{target.name}{kind}{PARTIAL_SUFFIX}") for kind in ("", ".journal"))
    with exclusively(target.with_name(f".{target.name}.lock"), f"another process is writing {target}"):
        check_room(paths, size, as_pixels, unfinished)
        done = _resumed(unfinished, journal, _plan(paths, size, as_pixels))
        with unfinished.open("r+b") as file, journal.open("ab") as log:
            _write_pictures(file, log, paths, done, size, as_pixels, workers or joblib.cpu_count())
            records = _read_journal(journal)
            damaged = [paths[row] for row in np.flatnonzero(records["kind"] == Kind.DAMAGED)]
            if len(damaged) == len(paths):
                raise InputError(f"{source} holds no readable image. {damaged[0]}: {reason_for(damaged[0])}")
            check_replaces_nothing(target, compress(names, records["kind"] != Kind.DAMAGED))
            loose = np.zeros(len(layout.loose), RECORD)
            loose["end"] = records["end"][-1]
            groups = [(part, name, len(own)) for part, name, own in listed] + [(LOOSE, "", len(loose))]
            tables = Tables(
                np.concatenate([records, loose]).view(np.uint8),
                pack_names(names),
                np.frombuffer(json.dumps(groups).encode(), np.uint8),
                pack_names([*map(reason_for, damaged), *[NO_CLASS_FOLDER] * len(loose)]),
            )
            finish(file, tables, size if as_pixels else None, bool(size and any(min(own) > size for own in sizes)))
            _flush(file)
        keep_mode(target, unfinished)
        unfinished.replace(target)
        journal.unlink()
    summary = f"{target}: {len(paths) - len(damaged):,} pictures in {target.stat().st_size / 1e6:,.1f} MB"
    left_out = damaged + layout.loose
    return summary + f". A run lists the files that were left out in its skipped.csv: {some_of(left_out)}" * bool(
        left_out
    )


def _own_side(sizes: set[tuple[int, int]]) -> int:
    """The side that a sample of the pictures shares."""
    if len({side for size in sizes for side in size}) != 1:
        raise InputError("the pictures are not squares of one size, so --pixels needs a --size")
    return min(sizes)[0]


def _plan(paths: list[str], size: int | None, as_pixels: bool) -> bytes:
    """It changes with anything that would change the pack."""
    digest = hashlib.sha256(repr((size, as_pixels)).encode())
    for path in paths:
        digest.update(os.fsencode(path))
        with suppress(OSError):
            stat = os.stat(path)  # noqa: PTH116 (a hot path)
            digest.update(f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}".encode())
    return digest.digest()


def _resumed(unfinished: Path, journal: Path, plan: bytes) -> np.ndarray:
    """The records of the pictures that are written already. A journal holds the plan, and then those records."""
    if unfinished.exists() and journal.exists() and journal.read_bytes().startswith(plan):
        records = _read_journal(journal)
        records = records[: np.searchsorted(records["end"], unfinished.stat().st_size - CONTENT_START, "right")]
        os.truncate(journal, len(plan) + records.nbytes)
        return records
    journal.write_bytes(plan)
    unfinished.write_bytes(b"")
    return np.zeros(0, RECORD)


def _read_journal(journal: Path) -> np.ndarray:
    content = journal.read_bytes()[hashlib.sha256().digest_size :]
    return np.frombuffer(content, RECORD, len(content) // RECORD.itemsize)


def _write_pictures(
    file: IO[bytes], log: IO[bytes], paths: list[str], done: np.ndarray, size: int | None, as_pixels: bool, workers: int
) -> None:
    saved = file.seek(CONTENT_START + int(done["end"].max(initial=0)))
    starts, records = range(len(done), len(paths), _FILES_IN_A_TASK), []
    run = joblib.Parallel(min(workers, max(1, len(starts))), return_as="generator", batch_size=1)
    options = size, as_pixels, Image.MAX_IMAGE_PIXELS
    with tqdm(desc="packing", total=len(paths), initial=len(done), unit=" images", mininterval=redraw_seconds()) as bar:
        # The workers do not wait for a slow disk, so they are given only a few tasks each at a time.
        for first in range(0, len(starts), 8 * workers):
            tasks = (paths[start : start + _FILES_IN_A_TASK] for start in starts[first : first + 8 * workers])
            for pictures in run(joblib.delayed(pack_files)(task, *options) for task in tasks):
                for content, *facts in pictures:
                    file.write(content)
                    records.append((file.tell() - CONTENT_START, *facts))
                bar.update(len(pictures))
                if file.tell() - saved > _BYTES_BETWEEN_SAVES or bar.n == len(paths):
                    _flush(file)  # The journal must never promise more than the disk holds.
                    log.write(np.array(records, RECORD).tobytes())
                    _flush(log)
                    saved, records = file.tell(), []


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
