"""Damps what varies within the base classes, such as pose and background."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


class Whitening(nn.Module):
    mean: Tensor
    matrix: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("matrix", torch.eye(dim))

    def forward(self, features: Tensor) -> Tensor:
        return (normalize(features, dim=-1) - self.mean) @ self.matrix

    def fit(self, base: Tensor, labels: Tensor, novel: Tensor, shrinkage: float = 0.5) -> None:
        """From the training features: base [Nb, D] with labels [Nb], and novel [Nn, D]."""
        base, novel = normalize(base.double(), dim=-1), normalize(novel.double(), dim=-1)
        self.matrix.copy_(within_class_whitening(base, labels, shrinkage))
        self.mean.copy_(torch.cat([base, novel]).mean(0))


def within_class_whitening(rows: Tensor, labels: Tensor, shrinkage: float) -> Tensor:
    """The symmetric matrix [D, D] that makes the deviations of rows [N, D] from their classes' centres white.

    `shrinkage` of the covariance is replaced by a sphere, so that a few labelled images cannot distort much.
    """
    counts = labels.bincount().clamp(min=1)[:, None]
    labels, counts = (own.to(rows.device, non_blocking=True) for own in (labels, counts))
    centres = rows.new_zeros(len(counts), rows.shape[1]).index_add(0, labels, rows) / counts
    deviations = rows - centres[labels]
    variances, axes = shrunk_axes(deviations.T @ deviations / len(rows), shrinkage)
    return axes * variances.rsqrt() @ axes.T


def shrunk_axes(covariance: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """The variances, least first, and the axes as columns, once `shrinkage` of the covariance is a sphere.

    That leaves the axes as they are. Without it, the solver can fail where there are far fewer rows than columns.
    """
    level = covariance.diagonal().mean()
    shrunk = (1 - shrinkage) * covariance
    shrunk.diagonal().add_(shrinkage * level.where(level > 1e-12, 1 / len(shrunk)))  # One image a class has none.
    return torch.linalg.eigh(shrunk)
