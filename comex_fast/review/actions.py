"""What each of a user's actions enters in the journal.

An action on a class changes the label of its photos and of no others. An action on photos labels those, and other
photos may follow them to that label, but go nowhere else.
"""

import unicodedata
from collections.abc import Mapping
from itertools import count

import numpy as np
from sklearn.cluster import KMeans

from comex_fast.errors import InputError
from comex_fast.inference.naming import DISCARD, is_cluster_name
from comex_fast.io.csv_input import same_name
from comex_fast.review.followers import followers
from comex_fast.review.sorting import NO_LABEL, Sorting
from comex_fast.runs.journal import Changes

_LONGEST_NAME = 200


def label_photos(
    sorting: Sorting, labels: Mapping[int, str], naming: Changes = Changes(), *, is_asked: bool = False
) -> Changes:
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
    return changes | Changes(moved=followers(sorting, sorting.after(changes), numbers, is_asked))


def rename(sorting: Sorting, label: str, name: str) -> Changes:
    """To another class's name, this merges the two."""
    _check_exists(sorting, label)
    if sorting.kind(label) not in ("named", "unnamed"):
        raise InputError("only a new class can be renamed or merged; a known one takes the name of its folder")
    return naming(sorting, dict.fromkeys(sorting.classes_of(label), spelled(sorting, name, replacing=label)))


def naming(sorting: Sorting, names: dict[int, str], by: list[int] | None = None) -> Changes:
    """Call these clusters so, for as long as the labels of the photos `by` stand if there are any."""
    turn, merges = 1 + max(map(sorting.last_merge, sorting.said.merges), default=0), {}
    for number, name in names.items():
        own, earlier = sorting.class_labels[number], sorting.said.merges.get(number, [])
        if name != own and set(sorting.classes_of(name)) - names.keys():
            labelled = [digest for digest, given in sorting.corrections.items() if given == number]
            merges[number] = [*earlier, (turn, own, labelled)]
        elif earlier and name != own and not names.keys() >= set(sorting.classes_of(own)):  # It leaves the others.
            merges[number] = []
    return Changes(names=sorting.classes.named(names), named_by=dict.fromkeys(names, by or []), merges=merges)


def split(sorting: Sorting, label: str) -> Changes:
    """It undoes the class's last merge. Without one, its last cluster leaves, or else the half that differs most."""
    _check_exists(sorting, label)
    if sorting.kind(label) in ("rejected", "discarded"):
        raise InputError("only a class can be split")
    clusters = [number for number in sorting.classes_of(label) if (sorting.numbers == number).any()]
    turn = max(map(sorting.last_merge, clusters))
    leaving = [number for number in clusters if sorting.last_merge(number) == turn]
    if len(leaving) < len(clusters):
        return _unmerged(sorting, label, leaving)

    taken = set(map(same_name, sorting.labels))
    other = next(name for number in count(2) if same_name(name := f"{label} ({number})") not in taken)
    other = "" if sorting.kind(label) == "unnamed" else other
    if len(clusters) > 1:
        number = max(number for number in clusters if sorting.classes.own_names[number] != label)
        changes = _parting(sorting, label, {number: other}, [])
        rows = np.flatnonzero((sorting.numbers == number) & ~sorting.is_corrected & sorting.is_free).tolist()
    else:
        number, rows = len(sorting.classes.own_names), _other_half(sorting, sorting.members(label))
        changes = Changes(names={number: other})
    half = {sorting.photos.digests[row]: number for row in rows}
    return changes | Changes(moved=half, split_off=half)


def _unmerged(sorting: Sorting, label: str, leaving: list[int]) -> Changes:
    """Each gets its label back, unless another class has taken that since."""
    stacks, own_names = {number: sorting.said.merges[number] for number in leaving}, sorting.classes.own_names
    taken, earlier = set(map(same_name, sorting.labels)), stacks[leaving[0]][-1][1]
    is_free = same_name(earlier) not in taken and earlier not in set(own_names) - {own_names[own] for own in leaving}
    names = dict.fromkeys(leaving, earlier if is_free and earlier != DISCARD else own_names[leaving[0]])
    labelled = [digest for stack in stacks.values() for digest in stack[-1][2]]
    return _parting(sorting, label, names, labelled) | Changes(
        merges={number: stacks[number][:-1] for number in leaving}
    )


def _parting(sorting: Sorting, label: str, names: dict[int, str], taking: list[int]) -> Changes:
    """These clusters leave the class under these names. Of the photos that the user has labelled, they take some."""
    staying = [number for number in sorting.classes_of(label) if number not in names]
    kept = dict.fromkeys(set(staying) & set(sorting.classes.cluster_numbers), label)
    labels = {digest: staying[0] for digest, number in sorting.corrections.items() if number in names}
    return Changes(
        names=sorting.classes.named(kept | names),
        named_by={number: [] for number in names},
        labels={digest: labels[digest] for digest in labels.keys() - taking},
    )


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
    return label_photos(sorting, {digest: label}, named, is_asked=True)


def _check_exists(sorting: Sorting, label: str) -> None:
    if label not in sorting.labels or not (sorting.places[sorting.is_free] == sorting.labels.index(label)).any():
        raise InputError(f"no photo is called {label!r} any more")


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
