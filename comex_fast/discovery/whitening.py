"""Damps what varies within the base classes, such as pose and background, in a frozen encoder's features."""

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
        """From the training features: base [Nb, D] with labels [Nb], and novel [Nn, D].

        `shrinkage` of the covariance is replaced by a sphere, so that a few labelled images cannot distort much.
        """
        base, novel = normalize(base.double(), dim=-1), normalize(novel.double(), dim=-1)
        counts = labels.bincount()[:, None]
        centres = base.new_zeros(len(counts), base.shape[1]).index_add(0, labels, base) / counts
        deviations = base - centres[labels]
        variances, axes = torch.linalg.eigh(deviations.T @ deviations / len(base))
        sphere = variances.mean() if variances.mean() > 1e-12 else 1 / len(variances)  # One image a class has none.
        self.matrix.copy_(axes * ((1 - shrinkage) * variances + shrinkage * sphere).rsqrt() @ axes.T)
        self.mean.copy_(torch.cat([base, novel]).mean(0))
