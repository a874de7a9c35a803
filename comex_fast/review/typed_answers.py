"""What edits to names.csv and corrections.csv enter in the journal."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from comex_fast.io.csv_input import same_name
from comex_fast.review import actions
from comex_fast.review.sorting import Sorting
from comex_fast.runs.journal import Changes
from comex_fast.runs.versions import Cells

# A new name on so few lines is given by example. On more, it picks those photos out of their cluster.
_EXAMPLES = 3


@dataclass(frozen=True)
class Edits:
    """A blank cell takes an answer back."""

    names: Cells = field(default_factory=dict)
    """By cluster."""
    corrections: Cells = field(default_factory=dict)
    """By digest."""

    def __len__(self) -> int:
        return len(self.names) + len(self.corrections)


def changes_of(sorting: Sorting, edits: Edits) -> Changes:
    corrections = {digest: text for digest, text in edits.corrections.items() if digest in sorting.photos.row_of}
    named = actions.naming(sorting, edits.names)
    labels = _as_labels(sorting.after(named), corrections)
    named |= actions.naming(sorting, _lost_names(sorting.after(named), labels))
    renamed = sorting.after(named)
    labels = _as_labels(renamed, corrections)
    return named | actions.label_photos(renamed, labels, _named_by_example(renamed, labels))


def _as_labels(sorting: Sorting, corrections: Cells) -> Cells:
    """A cell may give a class by its cluster's number, or in the spelling that its name had."""
    own = dict(zip(sorting.classes.own_names, sorting.class_labels, strict=False))
    spellings = {same_name(label): label for label in sorting.labels}
    return {digest: own.get(text) or spellings.get(same_name(text), text) for digest, text in corrections.items()}


def _lost_names(sorting: Sorting, labels: Cells) -> Cells:
    """The clusters whose name came from corrections, and that no correction calls so any more."""

    def stands(digest: int, number: int) -> bool:
        given = sorting.class_labels[sorting.corrections[digest]] if digest in sorting.corrections else ""
        return labels.get(digest, given) == sorting.class_labels[number]

    examples = {number: set(by) for number, by in sorting.said.named_by.items() if by}
    for digest, number in sorting.corrections.items():
        if number in examples:
            examples[number].add(digest)
    touched = {number: by for number, by in examples.items() if labels.keys() & by}
    return {number: "" for number, by in touched.items() if not any(stands(digest, number) for digest in by)}


def _named_by_example(sorting: Sorting, labels: Cells) -> Changes:
    """An unnamed cluster takes the new name whose examples are nearest to most of its photos."""
    lines, examples = defaultdict[str, int](int), defaultdict[str, list[int]](list)
    for digest, label in labels.items():
        lines[label] += 1
        examples[sorting.label_of(sorting.photos.row_of[digest])].append(digest)
    changes = Changes()
    for cluster, digests in examples.items():
        new = [digest for digest in digests if labels[digest] not in sorting.labels]
        if sorting.kind(cluster) != "unnamed" or not new or cluster in labels.values():
            continue
        units = sorting.photos.units
        members, rows = sorting.members(cluster), [sorting.photos.row_of[digest] for digest in new]
        nearest = (units[members] @ units[rows].T).argmax(1).numpy()
        names, sizes = np.unique(np.array([labels[digest] for digest in new], object)[nearest], return_counts=True)
        by = [digest for digest in new if labels[digest] == names[sizes.argmax()]]
        if lines[name := labels[by[0]]] <= _EXAMPLES or 2 * len(by) > len(members):
            changes |= actions.naming(sorting, dict.fromkeys(sorting.classes_of(cluster), name), by)
    return changes
