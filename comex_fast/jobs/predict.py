"""`predict`: classifies any number of files into a CSV file."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from comex_fast.data.decoding.pictures import Unreadable, least_side, read_picture
from comex_fast.data.decoding.probing import Kind, probe
from comex_fast.data.file_names import is_picture_name
from comex_fast.data.finding.index import walk
from comex_fast.errors import InputError
from comex_fast.inference.classifier import Classifier
from comex_fast.inference.predictor import Answer, check_count, check_thresholds, write_answers
from comex_fast.io.files import own_output
from comex_fast.io.progress_bars import with_progress
from comex_fast.machine.runtime import find_device
from comex_fast.runs.folder import RunFolder

logger = logging.getLogger(__name__)
_UNREADABLE = Answer("", "unreadable", 0.0)


def predict(
    run: Path,
    paths: Sequence[Path],
    out: Path,
    device: str,
    reject_below: float = 0.0,
    top_k: int = 1,
    reject_unfamiliar: float | None = None,
) -> None:
    check_thresholds(reject_below, reject_unfamiliar)
    check_count(top_k)
    RunFolder(run).check_output(out)
    if missing := [str(path) for path in paths if not os.path.exists(path)]:  # noqa: PTH110 (it allows a NUL)
        raise InputError(f"there is no file or folder {', '.join(missing)}")
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out must name a .csv file, not {out}")
    if all(path.is_dir() for path in paths) and not any(map(_may_be_picture, _files(paths))):
        raise InputError("those paths hold no images")
    classifier, waiting = Classifier(run, find_device(device)), deque[tuple[str, bool]]()
    least = least_side(classifier.config.preprocessing.image_size)

    def readable() -> Iterator[Image.Image]:
        for name in with_progress(_files(paths), "predicting", unit=" images"):
            try:
                picture = read_picture(name, least)
            except Unreadable as error:
                logger.warning("Skipping %s: %s", name, error)
                waiting.append((name, False))
                continue
            waiting.append((name, True))
            yield picture

    def rows(count: int) -> Iterator[tuple[str, list[Answer]]]:
        """Every file has one, in its place."""
        for answers in classifier.stream_top_k(readable(), top_k, reject_below, reject_unfamiliar):
            while not waiting[0][1]:
                yield waiting.popleft()[0], [_UNREADABLE] * count
            yield waiting.popleft()[0], answers
        yield from ((name, [_UNREADABLE] * count) for name, _ in waiting)

    with own_output(out):
        count = min(top_k, len(classifier.labels))
        write_answers(out, rows(count), count)


def _files(paths: Sequence[Path]) -> Iterator[str]:
    for path in paths:
        yield from (name for _, names in walk(path) for name in names) if path.is_dir() else [str(path)]


def _may_be_picture(path: str) -> bool:
    return is_picture_name(Path(path).name) or probe(path)[2] != Kind.DAMAGED
