"""What the report says about each label that the unlabelled images got."""

from dataclasses import dataclass

import numpy as np
from sklearn.preprocessing import normalize

_TYPICAL, _DOUBTFUL = 8, 4
_COLLAPSED_SHARE = 0.9


@dataclass(frozen=True)
class Group:
    place: int
    """Its label's place in the predictor's labels."""
    size: int
    agreement: float | None = None
    """The share of its images that a head keeps in one cluster, as a mean over the heads."""
    nearest_known: int | None = None
    similarity: float | None = None
    """The cosine between its centre and that known class's."""
    typical: tuple[int, ...] = ()
    """Images nearest its centre."""
    doubtful: tuple[int, ...] = ()
    """Other images, with the lowest confidence."""


def describe_groups(
    units: np.ndarray, places: np.ndarray, confidences: np.ndarray, heads: np.ndarray, known: np.ndarray, labels: int
) -> list[Group]:
    """Novel labels, then the known ones that got an image, each largest first.

    units [N, D], places and confidences [N], each head's clusters [H, N], and the known classes' centres [Cb, D]
    """
    groups = []
    for place in range(labels):
        members, is_novel = np.flatnonzero(places == place), place >= len(known)
        if not len(members):
            groups += [Group(place, 0)] * is_novel
            continue
        centre = normalize(units[members].mean(0, keepdims=True))[0]
        doubtful = members[confidences[members].argsort(kind="stable")[: min(_DOUBTFUL, len(members) // 2)]]
        others = np.setdiff1d(members, doubtful)
        typical = others[(-units[others] @ centre).argsort(kind="stable")[:_TYPICAL]]
        similarities = known @ centre
        agreement = np.mean([np.bincount(clusters).max() for clusters in heads[:, members]]) / len(members)
        groups.append(
            Group(
                place,
                len(members),
                float(agreement) if is_novel and len(heads) > 1 else None,
                int(similarities.argmax()) if is_novel else None,
                float(similarities.max()) if is_novel else None,
                tuple(typical.tolist()),
                tuple(doubtful.tolist()),
            )
        )
    return sorted(groups, key=lambda group: (group.place < len(known), -group.size))


def collapse_warning(clusters: np.ndarray, count: int) -> str | None:
    """From the cluster of each image that is taken as novel."""
    sizes = np.bincount(clusters, minlength=count)
    advice = "Try fewer --num-novel-classes, more --epochs or a lower --base-lr"
    if count < 2 or not len(clusters):
        return None
    if sizes.max() == len(clusters):
        return f"Every novel image fell into one cluster. {advice}"
    if sizes.max() >= _COLLAPSED_SHARE * len(clusters):
        return f"{sizes.max() / len(clusters):.0%} of the novel images fell into one cluster. {advice}"
    if 2 * (empty := int((sizes == 0).sum())) >= count:
        return f"{empty} of the {count} clusters are empty. {advice}"
    return None
