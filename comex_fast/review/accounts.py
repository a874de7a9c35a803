"""Says in a sentence what an action has changed, or what a name is about to do."""

from collections import Counter

import numpy as np

from comex_fast.inference.naming import DISCARD
from comex_fast.review import actions
from comex_fast.review.sorting import Sorting

_MOST_PARTS = 3


def account(before: Sorting, after: Sorting) -> str:
    """From the labels themselves, so that it cannot differ from what happened."""
    if before.photos.digests != after.photos.digests:  # Another program has added photos meanwhile.
        return "That is saved."
    old, new = (np.array(own.labels, object)[own.places] for own in (before, after))
    rows = np.flatnonzero((old != new) & after.is_free)
    changes = Counter(zip(old[rows], new[rows], strict=True)).most_common()
    parts = [_change(size, source, target) for (source, target), size in changes[:_MOST_PARTS]]
    if rest := sum(size for _, size in changes[_MOST_PARTS:]):
        parts.append(f"{rest:,} more changed their label")
    return "; ".join(parts) + "." if parts else "No label changed."


def surprise(sorting: Sorting, label: str, typed: str, means_to_merge: bool) -> str | None:
    """What giving the class this name will do, if that is not what the user set out to do."""
    name = actions.spelled(sorting, typed, replacing=label)
    merges = name != label and name in sorting.labels
    if merges and not means_to_merge:
        effect = f"discard all of {label}" if name == DISCARD else f"merge {label} into that class"
        return f"The label {name} is in use already, so this will {effect}."
    if means_to_merge and not merges and name != label:
        return f"No class is called {name}, so this will rename {label} and merge nothing."
    return None


def _change(size: int, source: str, target: str) -> str:
    photos = f"{size:,} photo{'s' * (size > 1)}"
    if target == DISCARD:
        return f"{photos} of {source or 'no class'} {'were' if size > 1 else 'was'} discarded"
    return f"{photos} went from {source or 'no class'} to {target or 'no class'}"
