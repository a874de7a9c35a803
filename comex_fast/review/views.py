"""What the review page is sent. It knows a photo by an id that follows from its file, and a class by its label."""

import hashlib
import os
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from comex_fast.io.csv_input import same_name
from comex_fast.review.answer_files import as_written
from comex_fast.review.questions import IN_DOUBT, Question, next_questions
from comex_fast.review.reviewing import Review
from comex_fast.review.sorting import Photos, Sorting
from comex_fast.runs.pile import describe_missing

Json = dict[str, Any]
_QUESTIONS, _COMPANIONS, _MOST_FOLLOWERS = 3, 5, 100
_KIND_ORDER = ["unnamed", "named", "base", "rejected", "discarded"]


class Wanted(NamedTuple):
    """The photos of a gallery. With a `search` or `only_added`, they come from every class."""

    label: str
    search: str
    only_added: bool
    doubtful_first: bool


@lru_cache(1)
def ids_by_path(photos: Photos) -> dict[str, str]:
    """A browser keeps pictures by their ids, so another photo at the same path has another."""
    return {
        path: hashlib.sha256(os.fsencode(f"{digest} {path}")).hexdigest()[:20]
        for path, digest in zip(photos.pile.paths, photos.digests, strict=True)
    }


@lru_cache(1)
def rows_by_id(photos: Photos) -> dict[str, int]:
    return {ids_by_path(photos)[path]: row for row, path in enumerate(photos.pile.paths)}


def overview(review: Review, skipped: int) -> Json:
    """`skipped` questions are passed over in this tab, so that many more are sent."""
    sorting = review.sorting()
    places, labels, pile = sorting.places[sorting.is_free], sorting.labels, sorting.photos.pile
    sizes = np.bincount(places, minlength=len(labels)).tolist()
    doubtful = np.bincount(places, sorting.doubts[sorting.is_free] > IN_DOUBT, len(labels)).astype(int).tolist()
    classes: list[Json] = [
        {"label": label, "kind": sorting.kind(label), "size": size, "doubtful": count}
        for label, size, count in zip(labels, sizes, doubtful, strict=True)
        if size or sorting.kind(label) == "base"
    ]
    followers = review.followers(sorting)
    return {
        "title": as_written(review.run.path.absolute().name),
        "photos": len(places),
        "doubtful": sum(doubtful),
        "added": int(pile.is_added.sum()),
        "unapplied": int(review.are_unrefined(sorting).sum()),
        "classes": sorted(classes, key=lambda each: (_KIND_ORDER.index(each["kind"]), -each["size"])),
        "questions": [_question(sorting, question) for question in next_questions(sorting, _QUESTIONS + skipped)],
        "undo": review.undoable(),
        "redo": review.redoable(),
        "followed": len(followers),
        "followers": [_photo(sorting, path) for path in followers[:_MOST_FOLLOWERS]],
        "removed": len(review.removed(sorting)),
        "missing": as_written(describe_missing(pile, sorting.is_free & ~sorting.is_discarded)),
        "problems": list(map(as_written, review.problems)),
    }


def gallery(sorting: Sorting, wanted: Wanted, count: int) -> Json:
    """The first `count` photos, and the ids of all."""
    pile, ids = sorting.photos.pile, ids_by_path(sorting.photos)
    if wanted.search or wanted.only_added:
        rows = np.flatnonzero(sorting.is_free & (pile.is_added | (not wanted.only_added)))[::-1]  # The newest first.
        text = same_name(wanted.search)
        rows = rows[np.array([text in same_name(pile.paths[row].rpartition(os.sep)[2]) for row in rows], bool)]
    else:
        rows = sorting.members(wanted.label)
    if wanted.doubtful_first:
        rows = rows[::-1][np.argsort(-sorting.doubts[rows[::-1]], kind="stable")]
    photos = [
        _photo(sorting, pile.paths[row])
        | {"label": sorting.label_of(row), "corrected": bool(sorting.is_corrected[row] or pile.is_copy[row])}
        | {"doubtful": bool(sorting.doubts[row] > IN_DOUBT)}
        for row in rows[:count].tolist()
    ]
    return {"photos": photos, "size": len(rows), "ids": [ids[pile.paths[row]] for row in rows.tolist()]}


def _question(sorting: Sorting, question: Question) -> Json:
    is_about_all = question.names_cluster and question.kind == "what"
    others = sorting.members(question.labels[0])[1 : 1 + _COMPANIONS].tolist() if is_about_all else []
    return {
        "kind": question.kind,
        "shown": [_photo(sorting, path) for path in question.paths],
        "companions": [_photo(sorting, sorting.photos.pile.paths[row]) for row in others],
        "labels": question.labels,
        "photos": question.photos,
        "names_cluster": question.names_cluster,
    }


def _photo(sorting: Sorting, path: str) -> Json:
    return {"id": ids_by_path(sorting.photos)[path], "path": as_written(path)}
