"""What each of a user's actions changes in names.csv and corrections.csv."""

import unicodedata
from collections.abc import Sequence
from itertools import count

import numpy as np
from sklearn.cluster import KMeans

from comex_fast.csv_input import same_name
from comex_fast.errors import InputError
from comex_fast.inference.naming import DISCARD
from comex_fast.review.answers import Answers, is_cluster_name, path_key
from comex_fast.review.questions import Question
from comex_fast.review.sorting import Sorting

_LONGEST_NAME = 200


def move(sorting: Sorting, paths: Sequence[str], label: str) -> Answers:
    label, keys = spelled(sorting, label), [path_key(path) for path in paths]
    if unknown := [key for key in keys if key not in sorting.sorter.row_of]:
        raise InputError(f"{unknown[0]} is none of the run's unlabelled photos")
    return Answers(corrections=dict.fromkeys(keys, label))


def rename(sorting: Sorting, label: str, name: str) -> Answers:
    """To another class's name, this merges the two."""
    _check_exists(sorting, label)
    if sorting.kind(label) not in ("named", "unnamed"):
        raise InputError("only a new class can be renamed or merged; a known one takes the name of its folder")
    name = spelled(sorting, name, replacing=label)
    names = {cluster: "" if name == cluster else name for cluster in sorting.clusters_of(label)}
    return Answers(names, {key: name for key, own in sorting.answers.corrections.items() if own == label})


def split(sorting: Sorting, label: str) -> Answers:
    _check_exists(sorting, label)
    if sorting.kind(label) in ("rejected", "discarded"):
        raise InputError("only a class can be split")
    taken = set(map(same_name, sorting.labels))
    other = next(name for number in count(2) if same_name(name := f"{label} ({number})") not in taken)
    return _unmerge(sorting, label, other) or _halve(sorting, label, other)


def _unmerge(sorting: Sorting, label: str, other: str) -> Answers:
    """The last of several merged groups gets the `other` name, and so do its corrections."""
    sorter, first = sorting.sorter, sorting.sorter.pile.first_groups
    groups = [group for group, name in enumerate(sorting.group_labels) if name == label and (first == group).any()]
    if len(groups) < 2:
        return Answers()
    clusters = [sorter.clusters[group - len(sorter.base_names)] for group in groups if group >= len(sorter.base_names)]
    if clusters[-1] == label:  # The others are merged into it by its number, so it must keep that.
        groups, clusters = groups[:-1], clusters[:-1]
    rows = np.flatnonzero((first == groups[-1]) & sorting.is_corrected).tolist()
    return Answers({clusters[-1]: other}, {sorter.keys[row]: other for row in rows if sorting.label_of(row) == label})


def _halve(sorting: Sorting, label: str, other: str) -> Answers:
    """The most typical photo of each half gets a label, and those two teach the others."""
    rows = sorting.members(label)
    units = sorting.sorter.teacher.units[rows].numpy()
    if len(np.unique(units, axis=0)) < 2:
        raise InputError("only a class with at least two different photos can be split")
    halves = KMeans(2, n_init=3, random_state=0).fit(units)
    is_second = halves.labels_ == 1
    # The half with more of the user's own corrections keeps the label, and failing that the larger one.
    weights = 1 + len(rows) * sorting.is_corrected[rows]
    kept = int(weights[is_second].sum() > weights[~is_second].sum())
    distances = halves.transform(units) + np.where(halves.labels_[:, None] == [0, 1], 0, np.inf)
    distances[sorting.is_corrected[rows], 1 - kept] = np.inf
    if np.isinf(distances[:, 1 - kept]).all():
        raise InputError("you have labelled these photos yourself; select some and move them")
    keys = [sorting.sorter.keys[row] for row in rows[distances.argmin(0)]]
    return Answers(corrections={keys[kept]: label, keys[1 - kept]: other})


def answer(sorting: Sorting, question: Question, reply: str | bool) -> Answers:
    """A label for a "what" question, and True or False for a "same" one."""
    if not isinstance(reply, str if question.kind == "what" else bool | np.bool_):
        raise InputError(f'a "what" question takes a label and a "same" one True or False, not {reply!r}')
    own = question.labels[0]
    label = reply if isinstance(reply, str) else question.labels[1 if reply else 0]
    changes = move(sorting, question.paths[:1], label)
    # Another tab may have named the cluster since the question was asked.
    is_open = question.names_cluster and own in sorting.group_labels
    if is_open and not {own, DISCARD} & set(changes.corrections.values()):
        return rename(sorting, own, label) | changes
    return changes


def _check_exists(sorting: Sorting, label: str) -> None:
    if not len(sorting.members(label)):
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
    if typed in sorting.sorter.base_names:
        return typed
    named = dict(zip(sorting.sorter.clusters, sorting.group_labels[len(sorting.sorter.base_names) :], strict=True))
    spellings = {label: label for label in sorting.labels} | named
    meant = {same_name(spelling): label for spelling, label in spellings.items()}.get(same_name(name), name)
    if is_cluster_name(meant) and meant not in sorting.labels:
        raise InputError(f"there is no cluster {meant}; to start a class, give it a name")
    if meant == replacing:  # It is being spelled anew, or given its cluster's number back.
        return same_name(name) if same_name(name) in named else name
    return meant
