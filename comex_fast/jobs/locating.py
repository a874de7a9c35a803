"""Finds the photos of a run that have moved."""

from pathlib import Path

from comex_fast.errors import InputError
from comex_fast.jobs.adding import readable_photos
from comex_fast.review.reviewing import Review
from comex_fast.runs.folder import RunFolder


def locate(path: str | Path, folder: Path) -> int:
    """Look in a folder for the photos that have moved, and return how many are there. It adds no other photo."""
    run = RunFolder(path)
    with run.locked():
        earlier = run.read_pile()
        assert earlier is not None
        images, _ = readable_photos([folder.expanduser()], run.read_config())
        pile = earlier.found_among(images)
        new_paths = {new for old, new in zip(earlier.paths, pile.paths, strict=True) if new != old}
        if not (found := len(new_paths & set(images.paths))):
            raise InputError(f"none of the missing photos is in {folder}")
        review = Review(run, pile)
        with review.lock:
            review.note_moves(earlier)
            run.write_pile(pile)
    return found
