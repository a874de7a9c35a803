"""Groups of rows, as an array with each row's group number."""

import numpy as np
import torch
from torch import Tensor


def group_sums(rows: Tensor, groups: np.ndarray) -> Tensor:
    """[N, D] -> [groups, D]"""
    return rows.new_zeros(groups.max(initial=-1) + 1, rows.shape[1]).index_add_(0, torch.tensor(groups), rows)


def renumbered(groups: np.ndarray) -> np.ndarray:
    """In the same order, without the numbers that no row has."""
    return np.unique(groups, return_inverse=True)[1]
