"""The best one-to-one match of clusters to classes, by the Hungarian method."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int] | None = None) -> np.ndarray:
    """A table of how often each row number occurs with each column number."""
    counts = np.zeros(shape or (rows.max(initial=0) + 1, columns.max(initial=0) + 1), np.int64)
    np.add.at(counts, (rows, columns), 1)
    return counts


def best_pairs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows, in order, and their columns, whose counts have the largest sum."""
    return linear_sum_assignment(counts, maximize=True)


def is_matched(clusters: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each image, whether the best match gives its cluster its class."""
    counts = count_pairs(clusters, labels)
    is_pair = np.zeros(counts.shape, bool)
    is_pair[best_pairs(counts)] = True
    return is_pair[clusters, labels]
