"""How far a run on photos can be trusted, where nobody knows the true labels."""

from typing import NamedTuple

import numpy as np
import torch

from comex_fast.discovery.neighbours import graph_degree, nearby_others
from comex_fast.report.findings import Findings

_NEIGHBOURS, _MOST_NAMED = 8, 5


class Trust(NamedTuple):
    in_doubt: int
    shares: dict[int, float]
    """By place in the labels, the share of its photos that is in doubt."""
    worst: list[int]
    """The places with the most photos in doubt."""


@torch.no_grad()
def trust_in(findings: Findings) -> Trust:
    """A photo is in doubt if at least a quarter of its nearest photos have another label, and the user gave it none."""
    recognition, known, device = findings.predictor.recognition, findings.known, findings.predictor.model.device
    assert recognition is not None
    units = recognition.familiarity.space.place(torch.cat([findings.features, known.features]).to(device)).cpu()
    places, labels = findings.places, np.append(findings.places, known.labels)
    count = graph_degree(len(labels), _NEIGHBOURS, len(np.unique(labels)))
    neighbours = nearby_others(units, count)[1][: len(places)].numpy()
    is_in_doubt = ((labels[neighbours] != places[:, None]).mean(1) >= 0.25) & ~findings.is_certain & (places >= 0)

    sizes, doubts = np.bincount(places[places >= 0]), np.bincount(places[places >= 0], is_in_doubt[places >= 0])
    shares = {place: float(doubts[place] / sizes[place]) for place in np.flatnonzero(sizes).tolist()}
    worst = [place for place in np.argsort(-doubts, kind="stable")[:_MOST_NAMED].tolist() if doubts[place]]
    return Trust(int(is_in_doubt.sum()), shares, worst)
