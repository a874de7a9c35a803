"""What the review page is sent. It knows a photo by an id that follows from its path, and a class by its label."""

import hashlib
import os
from functools import lru_cache
from typing import Any

import numpy as np

from comex_fast.inference.naming import DISCARD
from comex_fast.review.questions import IN_DOUBT, Question
from comex_fast.review.reviewing import Review
from comex_fast.review.sorting import Sorter, Sorting
from comex_fast.runs.pile import DISCARDED

Json = dict[str, Any]
_QUESTIONS, _COMPANIONS = 12, 5
_KIND_ORDER = ["unnamed", "named", "base", "rejected", "discarded"]


def photo_id(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:20]


@lru_cache(1)
def paths_by_id(sorter: Sorter) -> dict[str, str]:
    return {photo_id(path): path for path in sorter.pile.paths}


def overview(review: Review, skipped: int) -> Json:
    """`skipped` questions are passed over in this tab, so that many more are sent."""
    sorting = review.sorting()
    places, labels = sorting.places[sorting.is_free], sorting.labels
    sizes = np.bincount(places, minlength=len(labels)).tolist()
    doubtful = np.bincount(places, sorting.doubts[sorting.is_free] > IN_DOUBT, len(labels)).astype(int).tolist()
    classes: list[Json] = [
        {"label": label, "kind": sorting.kind(label), "size": size, "doubtful": count}
        for label, size, count in zip(labels, sizes, doubtful, strict=True)
        if size or sorting.kind(label) == "base"
    ]
    return {
        "title": _text(review.run.path.absolute().name),
        "photos": len(places),
        "doubtful": sum(doubtful),
        "unapplied": _count_unapplied(review, sorting),
        "classes": sorted(classes, key=lambda each: (_KIND_ORDER.index(each["kind"]), -each["size"])),
        "questions": [_question(sorting, question) for question in review.questions(_QUESTIONS + skipped)],
        "undo": review.undoable(),
        "removed": len(review.removed()),
        "problems": review.unknown_files,
    }


def gallery(sorting: Sorting, label: str, doubtful_first: bool, count: int) -> Json:
    rows = sorting.members(label)
    if doubtful_first:
        rows = rows[::-1][np.argsort(-sorting.doubts[rows[::-1]], kind="stable")]
    photos = [
        _photo(sorting.sorter.pile.paths[row])
        | {"corrected": bool(sorting.is_corrected[row]), "doubtful": bool(sorting.doubts[row] > IN_DOUBT)}
        for row in rows[:count].tolist()
    ]
    return {"photos": photos, "size": len(rows)}


def _question(sorting: Sorting, question: Question) -> Json:
    is_about_all = question.names_cluster and question.kind == "what"
    others = sorting.members(question.labels[0])[1 : 1 + _COMPANIONS].tolist() if is_about_all else []
    return {
        "kind": question.kind,
        "shown": [_photo(path) for path in question.paths],
        "companions": [_photo(sorting.sorter.pile.paths[row]) for row in others],
        "labels": question.labels,
        "photos": question.photos,
        "names_cluster": question.names_cluster,
    }


def _count_unapplied(review: Review, sorting: Sorting) -> int:
    """The photos whose label `refine` would change."""
    refinement, sorter = review.run.read_refinement(), sorting.sorter
    labels = refinement.labels if refinement else [*sorter.base_names, *sorter.clusters]
    stored = np.where(sorter.pile.groups == DISCARDED, DISCARD, np.array([*labels, ""])[sorter.pile.groups.clip(-1)])
    return int((stored != np.array(sorting.labels)[sorting.places])[sorting.is_free].sum())


def _photo(path: str) -> Json:
    return {"id": photo_id(path), "path": _text(path)}


def _text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()
