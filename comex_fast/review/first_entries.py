"""Starts the journal of a run that has none: a new one, one that release 0.1 reviewed, or one that lost it."""

import numpy as np

from comex_fast.inference.naming import DISCARD
from comex_fast.io.files import read_json
from comex_fast.review.answer_files import CorrectionsFile
from comex_fast.review.sorting import Sorting
from comex_fast.review.typed_answers import Edits
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.journal import Changes
from comex_fast.runs.pile import DISCARDED


def refined_state(run: RunFolder, blank: Sorting) -> Changes:
    """What leads from the first groups to those that the pile has stored."""
    pile, digests, classes = blank.photos.pile, blank.photos.digests, blank.classes
    if labels := run.read_refined_labels():
        cells = {number: labels[number] for number in classes.cluster_numbers if number < len(labels)}
        # Its base classes may have been renamed since.
        renamed = dict(zip(labels, classes.base_names, strict=False))
        cells = {number: renamed.get(label, label) for number, label in cells.items()}
    else:
        has_changed = not np.array_equal(pile.groups, pile.first_groups) or pile.is_corrected.any()
        cells = classes.read_names(run.names).cells if has_changed and run.names.exists() else {}
    names = {number: name for number, name in classes.named(cells).items() if name != ""}
    is_in_discarded_cluster = np.isin(pile.first_groups, [number for number in cells if cells[number] == DISCARD])
    has_moved = (pile.groups != pile.first_groups) & ~((pile.groups == DISCARDED) & is_in_discarded_cluster)
    return Changes(
        names=names,
        labels={digests[row]: int(pile.groups[row]) for row in np.flatnonzero(pile.is_corrected)},
        moved={digests[row]: int(pile.groups[row]) for row in np.flatnonzero(has_moved & ~pile.is_corrected)},
    )


def unrefined_actions(run: RunFolder, refined: Sorting, corrections: CorrectionsFile) -> list[tuple[str, Edits]]:
    """The title and the edits of each action that release 0.1 kept for Undo, from its last refinement on."""
    file, actions = run.path / ".undo.json", list[tuple[str, Edits]]()
    for step in read_json(file) if file.exists() else []:
        names, paths = step["after"]["names"], step["after"]["corrections"]
        edits = Edits(
            {refined.classes.number_of[cluster]: name for cluster, name in names.items()},
            {digest: label for path, label in paths.items() if (digest := corrections.find(path)) is not None},
        )
        own_names, held = refined.classes.own_names, corrections.cells(refined)
        is_refined = all(
            refined.class_labels[number] == (name or own_names[number]) for number, name in edits.names.items()
        )
        is_refined &= all(held.get(digest, "") == label for digest, label in edits.corrections.items())
        actions = [] if is_refined else [*actions, (step["title"], edits)]
    return actions
