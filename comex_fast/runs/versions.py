"""Tells a user's edits to a CSV file from what an old copy of it brings back.

A spreadsheet saves the whole file as it was when it was opened. So a saved file is compared with the version that it
was made from, which is taken to be the one that it differs from least.
"""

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

    @property
    def cells(self) -> Cells:
        return self.written | self.implied


class Difference(NamedTuple):
    edits: Cells
    outdated: Cells
    """The cells that the file has as an older version did."""


def cells_after(versions: Sequence[Version]) -> Cells:
    return {key: value for version in versions for key, value in version.cells.items()}


def changed_cells(before: Cells, after: Cells) -> Cells:
    return {key: after.get(key, "") for key in before | after if after.get(key, "") != before.get(key, "")}


def compare(versions: Sequence[Version], saved: Saved) -> Difference:
    changed = changed_cells(cells_after(versions), saved.cells)
    count = _nearest(versions, saved.written) if changed else len(versions)
    origin = cells_after(versions[:count])
    reverted = {key: value for key, value in changed.items() if value == origin.get(key, "")}
    is_typed = {key: version.is_typed for version in versions for key in version.cells}
    # Users know of what they typed themselves, and nobody starts a new file in order to leave it empty.
    if all(is_typed[key] for key in reverted) or not (count or any(saved.cells.values())):
        return Difference(changed, {})
    return Difference({key: value for key, value in changed.items() if key not in reverted}, reverted)


def _nearest(versions: Sequence[Version], cells: Cells) -> int:
    """How many versions lead up to the one that is most like `cells`. It is 0 for a file that was begun afresh."""
    held, distances = Cells(), [sum(map(bool, cells.values()))]
    for version in versions:
        now = {key: cells.get(key, "") for key in version.cells}
        gained = sum((now[key] == value) - (now[key] == held.get(key, "")) for key, value in version.cells.items())
        distances.append(distances[-1] - gained)
        held |= version.cells
    return min(reversed(range(len(distances))), key=distances.__getitem__)
