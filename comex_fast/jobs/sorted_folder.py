"""The folder that `sort` fills. The run notes each file before it is made there, and touches no other."""

import hashlib
import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

from comex_fast.data.decoding.probing import file_digest, holds
from comex_fast.io.files import PARTIAL_SUFFIX, remove_abandoned, remove_if_spare, replacing
from comex_fast.io.progress_bars import with_progress
from comex_fast.runs.folder import RunFolder

LONGEST_BYTES = 200


class Photo(NamedTuple):
    path: Path
    folder: str | None
    """None if it is discarded."""
    digest: int | None
    fault: str | None
    """Why its file cannot be read."""

    @classmethod
    def at(cls, path: str, folder: str | None, stored_digest: int | None) -> Self:
        try:
            digest = file_digest(path)
        except (OSError, ValueError) as error:
            return cls(Path(path), folder, stored_digest, getattr(error, "strerror", None) or str(error))
        if stored_digest not in (None, digest):
            return cls(Path(path), folder, stored_digest, "the file has other content now; `refine --add` takes it in")
        return cls(Path(path), folder, digest, None)


class Made(NamedTuple):
    digest: int
    target: str | None
    """Where it leads, if it is a link."""


class SortedFolder:
    def __init__(self, run: RunFolder, out: Path, link: bool) -> None:
        self.out, self.link = out, link
        self.ledger = run.path / f".sorted-{hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:16]}.jsonl"
        lines = self.ledger.read_text().split("\n")[:-1] if self.ledger.exists() else []  # A kill can cut the last.
        noted = {out / name: Made(*made) for name, *made in map(json.loads, lines)}
        self.own = {file: made for file, made in noted.items() if _is_as_made(file, made)}
        """The files that an earlier sorting made, and that nobody has changed."""
        self.moved_originals = False
        """Whether a file was moved that the run has as a photo's own, as it may once the first ones are gone."""
        self._originals: set[Path] = set()
        self._numbers: dict[Path, Iterator[int]] = defaultdict(lambda: count(1))
        self._foreign: dict[Path, dict[Made, list[Path]]] = {}

    def arrange(self, photos: list[Photo]) -> tuple[set[Path], list[Photo]]:
        """Give each photo one file. Returns those files, and the photos that have none."""
        self._write_ledger()
        copies = {file.resolve() for file, made in self.own.items() if not made.target}
        self._originals = copies & {photo.path.resolve() for photo in photos if not photo.fault}
        spare: dict[tuple[Made | None, str | None], list[Path]] = defaultdict(list)
        for file, made in sorted(self.own.items(), key=lambda item: item[0], reverse=True):
            spare[made, file.parent.name].append(file)
        placed, waiting = set[Path](), list[Photo]()
        for photo in (photo for photo in photos if photo.folder):
            if files := spare[self._form(photo), photo.folder]:
                placed.add(files.pop())
            else:
                waiting.append(photo)
        movable = self._without_surplus([file for files in spare.values() for file in files], photos, waiting)

        unplaced = []
        for photo in with_progress(waiting, "sorting", unit=" photos"):
            if file := self._place(photo, movable):
                placed.add(file)
            else:
                unplaced.append(photo)
        for folder in {file.parent for files in spare.values() for file in files}:
            with suppress(OSError):  # Only an empty one goes.
                folder.rmdir()
        self._write_ledger()
        return placed, unplaced

    def _form(self, photo: Photo) -> Made | None:
        """What is to stand for it. A link needs a file to lead to that is there, and that no sorting moves."""
        if photo.digest is None:
            return None
        original = photo.path.resolve() if self.link and not photo.fault else None
        return Made(photo.digest, str(original) if original and original not in self._originals else None)

    def _without_surplus(self, spare: list[Path], photos: list[Photo], waiting: list[Photo]) -> dict[Made, list[Path]]:
        """Of the files in wrong places, those that can be moved. A copy is deleted only if its photo is still there."""
        needed = Counter(map(self._form, waiting))
        holders, movable = defaultdict[int | None, list[Path]](list), defaultdict[Made, list[Path]](list)
        for photo in photos:
            holders[photo.digest].append(photo.path)
        for file in spare:
            made = self.own[file]
            if len(movable[made]) < needed[made]:
                movable[made].append(file)
            elif (made.target or file.resolve() not in self._originals) and remove_if_spare(file, holders[made.digest]):
                del self.own[file]
        return movable

    def _place(self, photo: Photo, movable: dict[Made, list[Path]]) -> Path | None:
        assert photo.folder
        folder, made = self.out / photo.folder, self._form(photo)
        if made is None or not (movable.get(made) or (not photo.fault and photo.path.exists())):
            return None
        folder.mkdir(parents=True, exist_ok=True)
        if (equal := self._others_in(folder).get(made)) and not movable.get(made):
            return equal.pop()
        target = self._free_name(folder, photo.path)
        with self.ledger.open("a") as ledger:
            ledger.write(self._line(target, made))
        if movable.get(made):
            del self.own[source := movable[made].pop()]
            self.moved_originals |= source.resolve() in self._originals
            source.rename(target)
        elif made.target:
            target.symlink_to(made.target)
        else:
            _copy(photo.path, target)
        self.own[target] = made
        return target

    def _others_in(self, folder: Path) -> dict[Made, list[Path]]:
        """What the run did not put there. It is never touched, but an equal file needs no twin."""
        if folder not in self._foreign:
            remove_abandoned(folder)
            found = self._foreign[folder] = defaultdict(list)
            for file in sorted(folder.iterdir(), reverse=True):
                if file not in self.own and file.is_file():
                    with suppress(OSError):
                        found[Made(file_digest(str(file)), _target(file))].append(file)
        return self._foreign[folder]

    def _free_name(self, folder: Path, photo: Path) -> Path:
        stem = os.fsencode(photo.stem)[:LONGEST_BYTES].decode(errors="ignore")
        numbers = self._numbers[folder / photo.name]
        names = (f"{stem} ({number}){photo.suffix}" if number > 1 else photo.name for number in numbers)
        return next(folder / name for name in names if not os.path.lexists(folder / name))

    def _write_ledger(self) -> None:
        with replacing(self.ledger, "w") as ledger:
            ledger.writelines(self._line(file, made) for file, made in self.own.items())

    def _line(self, file: Path, made: Made) -> str:
        return json.dumps([f"{file.parent.name}/{file.name}", *made]) + "\n"


def _target(file: Path) -> str | None:
    return str(file.readlink()) if file.is_symlink() else None


def _is_as_made(file: Path, made: Made) -> bool:
    with suppress(OSError):
        return _target(file) == made.target and bool(made.target or (file.is_file() and holds(str(file), made.digest)))
    return False


def _copy(photo: Path, target: Path) -> None:
    partial = target.with_name(f".copy.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        partial.touch(photo.stat().st_mode & 0o777 | 0o600)
        shutil.copyfile(photo, partial)
        with suppress(OSError):  # Some shares take neither times nor modes.
            shutil.copystat(photo, partial)
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)
