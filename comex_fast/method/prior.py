"""A prior over unequal clusters, estimated during training as in BYOP (Yang et al., CVPR 2023)."""

import torch
from torch import Tensor, nn

EVEN_EPOCHS = 5
"""Before this, predictions say little about the classes' sizes."""
_PRIOR_RATE = 0.01
_RECENT_RATE = 0.1


class ClassPrior(nn.Module):
    recent: Tensor
    """[H, K]: the share of the last few batches' rows that each cluster got. It ranks the clusters."""
    by_rank: Tensor
    """[H, K]: a slower average of those shares, smallest first."""
    steps_left: Tensor

    def __init__(self, heads: int, clusters: int, even_steps: int) -> None:
        super().__init__()
        self.register_buffer("recent", torch.full((heads, clusters), 1 / clusters))
        self.register_buffer("by_rank", self.recent.clone())
        self.register_buffer("steps_left", torch.tensor(even_steps))

    @torch.no_grad()
    def forward(self, logits: Tensor) -> Tensor:
        """Count the predictions in logits [H, V, Nn, K], and return the prior [H, 1, K]."""
        chosen = logits.argmax(-1, keepdim=True) == torch.arange(logits.shape[-1], device=logits.device)
        self.recent.lerp_(chosen.float().mean((1, 2)), _RECENT_RATE)
        shares, order = self.recent.sort(stable=True)
        self.by_rank.lerp_(shares, _PRIOR_RATE * (self.steps_left <= 0))
        self.steps_left.sub_(1)
        return torch.zeros_like(shares).scatter(-1, order, self.by_rank)[:, None]
