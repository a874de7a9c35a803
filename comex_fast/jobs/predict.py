"""`predict`: classifies any number of files into a CSV file."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from comex_fast.bars import chore
from comex_fast.data.file_names import is_picture_name
from comex_fast.data.index import walk
from comex_fast.data.pictures import Unreadable, least_side, read_picture
from comex_fast.data.probing import Kind, probe
from comex_fast.errors import InputError
from comex_fast.inference.classifier import Classifier
from comex_fast.inference.predictor import check_count, check_thresholds, write_answers
from comex_fast.machine.runtime import find_device
from comex_fast.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def predict(
    run: Path,
    paths: Sequence[Path],
    out: Path,
    device: str,
    reject_below: float = 0.0,
    top_k: int = 1,
    reject_unfamiliar: float = 0.0,
) -> None:
    check_thresholds(reject_below, reject_unfamiliar)
    check_count(top_k)
    RunFolder(run).check_output(out)
    if missing := [str(path) for path in paths if not path.exists()]:
        raise InputError(f"there is no file or folder {', '.join(missing)}")
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out must name a .csv file, not {out}")
    if all(path.is_dir() for path in paths) and not any(map(_may_be_picture, _files(paths))):
        raise InputError("those paths hold no images")
    classifier, waiting = Classifier(run, find_device(device)), deque[str]()
    least = least_side(classifier.config.preprocessing.image_size)

    def readable() -> Iterator[Image.Image]:
        for name in chore(_files(paths), "predicting", unit=" images"):
            try:
                picture = read_picture(name, least)
            except Unreadable as error:
                logger.warning("Skipping %s: %s", name, error)
                continue
            waiting.append(name)
            yield picture

    out.parent.mkdir(parents=True, exist_ok=True)
    ranked = classifier.stream_top_k(readable(), top_k, reject_below, reject_unfamiliar)
    rows = ((waiting.popleft(), answers) for answers in ranked)
    write_answers(out, rows, min(top_k, len(classifier.labels)))


def _files(paths: Sequence[Path]) -> Iterator[str]:
    for path in paths:
        yield from (name for _, names in walk(path) for name in names) if path.is_dir() else [str(path)]


def _may_be_picture(path: str) -> bool:
    return is_picture_name(Path(path).name) or probe(path)[2] != Kind.DAMAGED
