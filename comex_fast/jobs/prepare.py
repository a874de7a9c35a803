"""`prepare`: a downsized copy of a data set, which decodes faster."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from comex_fast.data.index import walk
from comex_fast.data.pictures import Unreadable, least_side, read_picture
from comex_fast.data.probing import Kind, probe
from comex_fast.errors import InputError
from comex_fast.files import PARTIAL_SUFFIX, read_json, replacing, write_csv, write_json


def prepare(source: Path, target: Path, size: int, quality: int, workers: int | None) -> str:
    """Mirror `source` with no shorter side above `size`. Files that are already there are left alone."""
    source, target = source.expanduser().resolve(), target.expanduser().resolve()
    if not source.is_dir():
        raise InputError(f"{source} is not a folder")
    if target.is_relative_to(source) or source.is_relative_to(target):
        raise InputError(f"{target} and {source} must not lie inside one another")
    if size < 1 or not 1 <= quality <= 100 or (workers is not None and workers < 1):
        raise InputError("--size and --workers must be at least 1, and --quality from 1 to 100")
    listing = list(walk(source))
    if not (total := sum(len(paths) for _, paths in listing)):
        raise InputError(f"{source} holds no images")
    _claim(target, {"size": size, "quality": quality})

    def convert(path: str) -> str:
        return _convert(Path(path), target / os.path.relpath(path, source), size, quality)

    outcomes, damaged = Counter[str](), []
    with (
        ThreadPoolExecutor(workers or os.cpu_count()) as pool,
        tqdm(total=total, unit=" images") as bar,
    ):
        for folder, paths in listing:
            mirror = target / os.path.relpath(folder, source)
            mirror.mkdir(exist_ok=True)
            for abandoned in mirror.glob(f".*{PARTIAL_SUFFIX}"):
                abandoned.unlink()
            for path, outcome in zip(paths, pool.map(convert, paths), strict=True):
                outcomes[outcome] += 1
                damaged += [[path]] * (outcome == "unreadable")
                bar.update()
    write_csv(target / "skipped.csv", ["path"], damaged)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
    return f"{target}: {summary}" + "; skipped.csv lists the unreadable ones" * bool(damaged)


def _claim(target: Path, settings: dict[str, int]) -> None:
    """Resume only into a copy made with the same settings."""
    record = target / "prepared.json"
    if record.exists():
        if (stored := read_json(record)) != settings:
            raise InputError(f"{target} was prepared with other settings: {stored}")
    elif target.exists() and (not target.is_dir() or any(not path.name.startswith(".") for path in target.iterdir())):
        raise InputError(f"{target} is neither an empty folder nor a prepared copy")
    else:
        target.mkdir(parents=True, exist_ok=True)
        write_json(record, settings)


def _convert(path: Path, copy: Path, size: int, quality: int) -> str:
    if path.suffix.lower() not in (".jpg", ".jpeg"):
        copy = copy.with_name(copy.name + ".jpg")  # Replacing the suffix could merge a.png with a.jpg.
    if copy.exists() and copy.stat().st_size:
        return "already there"
    try:
        picture = read_picture(path, least_side(size))
    except Unreadable:
        return "unreadable"
    scale = size / min(picture.size)
    with replacing(copy, durable=False) as file:
        if scale >= 1 and copy.name == path.name and probe(str(path))[2] == Kind.PLAIN:
            file.write(path.read_bytes())  # Encoding it again would only lose detail.
        else:
            if scale < 1:
                picture = picture.resize(
                    (round(picture.width * scale), round(picture.height * scale)), Image.Resampling.BICUBIC
                )
            picture.save(file, "JPEG", quality=quality)
    return "written"
