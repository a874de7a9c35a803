"""The novel images' nearest-neighbour graph, and first clusters read from it."""

import warnings

import numpy as np
import torch
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from torch import Tensor

from comex_fast.discovery.neighbours import graph_neighbours

_GRAPH_NEIGHBOURS = 15
_POWER_STEPS = 60
_SPARE_VECTORS = 10


def graph_clusters(features: Tensor, granularities: tuple[int, ...], heads: int, seed: int) -> list[Tensor]:
    """Spectral clusterings [H, N] for each granularity. Each head gets its own k-means, so the heads differ."""
    rng, classes = np.random.default_rng(seed), granularities[0]
    embedding = _spectral_embedding(graph_neighbours(features, _GRAPH_NEIGHBOURS, classes).numpy(), classes, rng)

    def cluster(count: int) -> np.ndarray:
        starts = 5 if count == classes else 1  # Over-clustering never predicts.
        return KMeans(min(count, len(embedding)), n_init=starts, random_state=rng.integers(2**31)).fit_predict(
            embedding
        )

    # Separate classes collapse to single points, too few to over-cluster. `Experts.start_from` allows for that.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return [torch.from_numpy(np.stack([cluster(count) for _ in range(heads)])).long() for count in granularities]


def _spectral_embedding(neighbours: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Unit rows of the normalised adjacency matrix's leading eigenvectors.

    Subspace iteration, because well-separated classes repeat the eigenvalue 1, and Lanczos can miss the repeats.
    """
    rows, count = neighbours.shape
    edges = sparse.csr_array((np.ones(rows * count), neighbours.ravel(), np.arange(rows + 1) * count), (rows, rows))
    edges = edges + edges.T
    scale = sparse.diags_array(edges.sum(1) ** -0.5)
    walk = scale @ edges @ scale
    vectors = rng.normal(size=(rows, min(rows, dim + _SPARE_VECTORS)))
    for _ in range(_POWER_STEPS):
        vectors = np.linalg.qr(walk @ (walk @ vectors)).Q
    rotation = np.linalg.eigh(vectors.T @ (walk @ vectors)).eigenvectors
    return normalize(vectors @ rotation[:, -dim:]).astype(np.float32)
