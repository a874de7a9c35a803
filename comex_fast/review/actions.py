"""What each of a user's actions enters in the journal.

An action on a class changes the label of its photos and of no others. An action on photos labels those, and the
photos follow whose propagated label it changes.
"""

import re
import unicodedata
from collections.abc import Mapping
from itertools import count

import numpy as np
from sklearn.cluster import KMeans

from comex_fast.csv_input import same_name
from comex_fast.errors import InputError
from comex_fast.inference.naming import DISCARD
from comex_fast.review.sorting import NO_LABEL, Sorting
from comex_fast.runs.journal import Changes

_LONGEST_NAME = 200


def label_photos(sorting: Sorting, labels: Mapping[int, str], naming: Changes = Changes()) -> Changes:
    """Give these photos, by digest, their labels. A blank one takes a label back. `naming` comes first."""
    named = sorting.after(naming)
    new_names = [label for label in dict.fromkeys(labels.values()) if label not in named.labels]
    changes = naming | Changes(names=dict(enumerate(new_names, len(named.classes.own_names))))
    named, numbers = sorting.after(changes), dict[int, int | None]()
    for digest, label in labels.items():
        number = named.class_for(label, int(named.numbers[named.photos.row_of[digest]])) if label else None
        if number != sorting.corrections.get(digest):
            numbers[digest] = number
    if not numbers:
        return changes
    changes |= Changes(labels=numbers)
    withdrawn = [sorting.photos.row_of[digest] for digest, number in numbers.items() if number is None]
    return changes | Changes(moved=_followers(sorting, sorting.after(changes), withdrawn))


def _followers(before: Sorting, after: Sorting, withdrawn: list[int]) -> dict[int, int]:
    photos, now = after.photos, after.propagated.labels
    # What the labels of before are called now.
    starts = before.place_of_class[before.starts] == before.propagated.labels
    firsts = np.array([before.class_for(label, 0) for label in before.labels])
    then = after.place_of_class[np.where(starts, before.starts, firsts[before.propagated.labels])]
    follows = (now != then) & ~after.is_corrected & ~after.is_discarded & (now != after.labels.index(DISCARD))
    follows[withdrawn] = True
    rows = np.flatnonzero(follows & after.is_free & (photos.first_rows == np.arange(len(now))))
    return {photos.digests[row]: after.class_for(after.labels[now[row]], int(after.starts[row])) for row in rows}


def rename(sorting: Sorting, label: str, name: str) -> Changes:
    """To another class's name, this merges the two."""
    _check_exists(sorting, label)
    if sorting.kind(label) not in ("named", "unnamed"):
        raise InputError("only a new class can be renamed or merged; a known one takes the name of its folder")
    return naming(sorting, dict.fromkeys(sorting.classes_of(label), spelled(sorting, name, replacing=label)))


def naming(sorting: Sorting, names: dict[int, str], by: list[int] | None = None) -> Changes:
    """Call these clusters so, for as long as the labels of the photos `by` stand if there are any."""
    return Changes(names=sorting.classes.named(names), named_by=dict.fromkeys(names, by or []))


def split(sorting: Sorting, label: str) -> Changes:
    """The last of several merged clusters leaves, and otherwise the half of the photos that differs most.

    Photos that the user has labelled stay.
    """
    _check_exists(sorting, label)
    if sorting.kind(label) in ("rejected", "discarded"):
        raise InputError("only a class can be split")
    taken = set(map(same_name, sorting.labels))
    other = next(name for number in count(2) if same_name(name := f"{label} ({number})") not in taken)
    merged = [number for number in sorting.classes_of(label) if (sorting.numbers == number).any()]
    if len(merged) > 1:
        leaving = max(number for number in merged if sorting.classes.own_names[number] != label)
        staying = dict.fromkeys(set(sorting.classes_of(label)) & set(sorting.classes.cluster_numbers), label)
        kept = next(number for number in merged if number != leaving)
        labelled = {digest: kept for digest, number in sorting.corrections.items() if number == leaving}
        return naming(sorting, staying | {leaving: other}) | Changes(labels={**labelled})
    number = len(sorting.classes.own_names)
    half = {sorting.photos.digests[row]: number for row in _other_half(sorting, sorting.members(label))}
    return Changes(names={number: other}, moved=half, split_off=half)


def _other_half(sorting: Sorting, rows: np.ndarray) -> list[int]:
    """The half with more of the user's own labels stays, and failing that the larger one. So do all those photos."""
    units, is_fixed = sorting.photos.units[rows].numpy(), (sorting.is_corrected | sorting.photos.pile.is_copy)[rows]
    if len(np.unique(units, axis=0)) < 2 or len(np.unique(sorting.photos.first_rows[rows])) < 2:
        raise InputError("only a class with at least two different photos can be split")
    halves = KMeans(2, n_init=3, random_state=0).fit_predict(units)
    staying = np.bincount(halves, 1 + len(rows) * is_fixed).argmax()
    if not (leaving := rows[(halves != staying) & ~is_fixed].tolist()):
        raise InputError("you have labelled these photos yourself; select some and move them")
    return leaving


def answer(sorting: Sorting, rows: list[int], cluster: str | None, reply: str | bool) -> Changes:
    """About the photo in the first of `rows`, and about the unnamed `cluster` that it stands for, if any.

    The reply is its label, or with a second row whether the two are of one class.
    """
    if not isinstance(reply, str if len(rows) == 1 else bool | np.bool_):
        raise InputError(f'a "what" question takes a label and a "same" one True or False, not {reply!r}')
    label = spelled(sorting, reply) if isinstance(reply, str) else sorting.label_of(rows[-1] if reply else rows[0])
    digest, named = sorting.photos.digests[rows[0]], Changes()
    # Another tab may have named the cluster since the question was asked.
    is_open = cluster == sorting.label_of(rows[0]) and sorting.kind(sorting.label_of(rows[0])) == "unnamed"
    if cluster and is_open and label not in (cluster, DISCARD, NO_LABEL):
        named = naming(sorting, dict.fromkeys(sorting.classes_of(cluster), label), by=[digest])
    return label_photos(sorting, {digest: label}, named)


def _check_exists(sorting: Sorting, label: str) -> None:
    if label not in sorting.labels or not (sorting.places[sorting.is_free] == sorting.labels.index(label)).any():
        raise InputError(f"no photo is called {label!r} any more")


def is_cluster_name(label: str) -> bool:
    return bool(re.fullmatch(r"novel-\d+", same_name(label)))


def spelled(sorting: Sorting, typed: str, replacing: str | None = None) -> str:
    """The label that `typed` means: a class's own spelling, a cluster's name, or else a new name."""
    name = unicodedata.normalize("NFC", " ".join(typed.split()))
    if (
        not same_name(name)
        or len(name) > _LONGEST_NAME
        or any(unicodedata.category(each) in ("Cc", "Cs") for each in name)
    ):
        raise InputError(f"a name needs 1 to {_LONGEST_NAME} characters, and no control character")
    if typed in sorting.classes.base_names:
        return typed
    named = {
        sorting.classes.own_names[number]: sorting.class_labels[number] for number in sorting.classes.cluster_numbers
    }
    spellings = {label: label for label in sorting.labels} | named
    meant = {same_name(spelling): label for spelling, label in spellings.items()}.get(same_name(name), name)
    if is_cluster_name(meant) and meant not in sorting.labels:
        raise InputError(f"there is no cluster {meant}; to start a class, give it a name")
    if meant == replacing:  # It is being spelled anew, or given its cluster's number back.
        return same_name(name) if same_name(name) in named else name
    return meant
