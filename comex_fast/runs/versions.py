"""Tells a user's edits to a CSV file from what an old copy of it brings back.

A spreadsheet saves the whole file as it was when it was opened. So the file's header has a stamp of the answers that it
was written with, and only what differs from those is an edit.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

Cells = dict[int, str]
"""By cluster or by photo. A missing one is blank."""


class Version(NamedTuple):
    cells: Cells
    """Those that differ from the version before."""
    is_typed: bool
    """Whether a user saved it."""


class Saved(NamedTuple):
    """What a file holds now."""

    written: Cells
    implied: Cells
    """The cells of rows that it is too old to have. They stay as they are."""
    stamp: int | None = None

    @property
    def cells(self) -> Cells:
        return self.written | self.implied


class Difference(NamedTuple):
    edits: Cells
    outdated: Cells
    """The cells that the file has as an older version did."""


def stamp_of(cells: Cells) -> int:
    """It follows from the cells alone, so it outlasts a lost journal. It is a sum, and so can follow each change."""
    return sum(zlib.crc32(ascii(cell).encode()) for cell in cells.items() if cell[1]) % 2**32


def cells_after(versions: Sequence[Version]) -> Cells:
    return {key: value for version in versions for key, value in version.cells.items()}


def changed_cells(before: Cells, after: Cells) -> Cells:
    return {key: after.get(key, "") for key in before | after if after.get(key, "") != before.get(key, "")}


def compare(versions: Sequence[Version], saved: Saved) -> Difference:
    changed = changed_cells(cells_after(versions), saved.cells)
    outdated = _outdated(versions, saved, changed) if changed else {}
    return Difference({key: value for key, value in changed.items() if key not in outdated}, outdated)


def _outdated(versions: Sequence[Version], saved: Saved, changed: Cells) -> Cells:
    if (count := _origin(versions, saved.stamp)) is not None:
        # A spreadsheet that is saved again also brings back what it saved before.
        origin = cells_after(versions[:count])
        typed = {cell for version in versions[count:] if version.is_typed for cell in version.cells.items()}
        return {key: value for key, value in changed.items() if value == origin.get(key, "") or (key, value) in typed}

    # A script has written it afresh. That may change whatever was typed, but it may not know of the page's answers.
    if not any(saved.cells.values()) and versions[0].cells:  # Nobody starts a new file in order to leave it empty.
        return {}
    held = {cell for version in versions for cell in version.cells.items()}
    is_typed = {key: version.is_typed for version in versions for key in version.cells}
    return {
        key: value
        for key, value in changed.items()
        if not is_typed.get(key, True) and (not value or (key, value) in held)
    }


def _origin(versions: Sequence[Version], stamp: int | None) -> int | None:
    """How many versions lead up to the last one with this stamp."""
    held, stamps = Cells(), [0]
    for version in versions:
        replaced = {key: held.get(key, "") for key in version.cells}
        stamps.append((stamps[-1] - stamp_of(replaced) + stamp_of(version.cells)) % 2**32)
        held |= version.cells
    return max((count for count, own in enumerate(stamps) if own == stamp), default=None)
