"""The baseline: k-means on unit features, as the best of ten starts."""

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn.functional import normalize

_STARTS, _MOST_ROUNDS, _ROUNDS_BETWEEN_LOOKS = 10, 300, 50


def kmeans_clusters(features: Tensor, clusters: int, seed: int) -> np.ndarray:
    """It is found on the features' own device."""
    units, clusters = normalize(features, dim=-1), min(clusters, len(features))
    if units.is_cuda:
        return all_starts_at_once(units, clusters, seed).cpu().numpy()
    return KMeans(clusters, n_init=_STARTS, random_state=seed).fit_predict(units.cpu().numpy())


def all_starts_at_once(units: Tensor, clusters: int, seed: int) -> Tensor:
    """scikit-learn's algorithm, in the few large operations that suit a card. Centres are [starts, K, D]."""
    centres, members = _first_centres(units, clusters, seed), units.new_empty(_STARTS, clusters, len(units))
    numbers = torch.arange(clusters, device=units.device)[:, None]
    for _ in range(_MOST_ROUNDS // _ROUNDS_BETWEEN_LOOKS):
        for _ in range(_ROUNDS_BETWEEN_LOOKS):
            distances, labels = _squared_distances(units, centres).min(1)
            torch.eq(labels[:, None], numbers, out=members)
            # A cluster that has lost its rows starts again from the origin, which is near to the rows that fit worst.
            centres, before = members @ units / members.sum(2, keepdim=True).clamp_(min=1), centres
        if not _have_moved(centres, before):
            break
    return labels.index_select(0, distances.sum(1).argmin()[None])[0]


def _have_moved(centres: Tensor, before: Tensor) -> bool:
    return bool((centres != before).any())


def _first_centres(units: Tensor, clusters: int, seed: int) -> Tensor:
    """Greedy k-means++: of a few rows that are drawn by their distance, each time the one that lowers it most."""
    draws = torch.rand(clusters, _STARTS, 2 + int(np.log(clusters)), generator=torch.Generator().manual_seed(seed))
    nearest, starts = units.new_full((_STARTS, len(units)), 4.0), torch.arange(_STARTS, device=units.device)
    centres = []
    for shares in draws.to(units.device):
        totals = nearest.cumsum(1)
        tried = units[torch.searchsorted(totals, shares * totals[:, -1:]).clamp(max=len(units) - 1)]
        distances = _squared_distances(units, tried).add_(1).clamp_(min=0).minimum(nearest[:, None])
        best = distances.sum(2).argmin(1)
        nearest = distances[starts, best]
        centres.append(tried[starts, best])
    return torch.stack(centres, 1)


def _squared_distances(units: Tensor, centres: Tensor) -> Tensor:
    """[starts, K, N], less the rows' own squared length of 1."""
    flat = centres.flatten(0, 1)
    return torch.addmm(flat.square().sum(1, keepdim=True), flat, units.T, alpha=-2).unflatten(0, centres.shape[:2])
