"""The novel experts' MLPs, stacked so that all of them take two matrix products."""

import torch
from torch import Tensor, nn

MOMENTUM = 0.1
EPSILON = 1e-5


class Projectors(nn.Module):
    """`count` independent MLPs: Linear, BatchNorm1d, ReLU, Linear, initialised as PyTorch does.

    Activations are [unit, view, row]. Batch norm for one view is then a layer norm over the last axis, and no
    transposed copy is needed on either side of it.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, count: int, feature_dim: int, hidden_dim: int, proj_dim: int) -> None:
        super().__init__()
        self.count = count
        units = count * hidden_dim
        self.hidden_weight = _uniform(units, feature_dim, fan_in=feature_dim)
        self.hidden_bias = _uniform(units, 1, 1, fan_in=feature_dim)
        self.norm_weight = nn.Parameter(torch.ones(units, 1, 1))
        self.norm_bias = nn.Parameter(torch.zeros(units, 1, 1))
        self.out_weight = _uniform(count, proj_dim, hidden_dim, fan_in=hidden_dim)
        self.out_bias = _uniform(count, proj_dim, 1, fan_in=hidden_dim)
        self.register_buffer("running_mean", torch.zeros(units))
        self.register_buffer("running_var", torch.ones(units))

    def forward(self, rows: Tensor, views: int) -> Tensor:
        """rows [V * N, D], one view after another -> [count, V * N, P]"""
        # With a copy for each view, their gradients are summed over rows first, as the norm's own are. Compiled, the
        # backward pass is then one kernel.
        bias, scale, shift = (
            each.expand(-1, views, 1) for each in (self.hidden_bias, self.norm_weight, self.norm_bias)
        )
        # Added apart, the bias joins the fused normalisation and makes it float32 under autocast.
        hidden = (self.hidden_weight @ rows.T).unflatten(1, (views, -1)) + bias
        hidden = torch.addcmul(shift, self._standardise(hidden), scale).relu()
        return torch.baddbmm(self.out_bias, self.out_weight, hidden.view(self.count, -1, rows.shape[0])).mT.contiguous()

    def _standardise(self, hidden: Tensor) -> Tensor:
        if not self.training:
            return (hidden - self.running_mean[:, None, None]) * (self.running_var[:, None, None] + EPSILON).rsqrt()
        units, views, rows = hidden.shape
        standardised, mean, inverse_std = torch.native_layer_norm(hidden, [rows], None, None, EPSILON)
        with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
            # The same as one update for each view, view 0 first.
            shares = torch.logspace(views - 1, 0, views, 1 - MOMENTUM, device=mean.device, dtype=mean.dtype)
            kept, variance = (1 - MOMENTUM) ** views, inverse_std**-2 - EPSILON
            self.running_mean.addmv_(mean.view(units, views), shares, beta=kept, alpha=MOMENTUM)
            self.running_var.addmv_(variance.view(units, views), shares, beta=kept, alpha=MOMENTUM * rows / (rows - 1))
        return standardised


def _uniform(*shape: int, fan_in: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))
