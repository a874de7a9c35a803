"""The two terms of IIC (Li et al., CVPR 2023). Both are symmetric KL divergences: half the sum of both directions."""

from torch import Tensor


def between_sets(base_rows: Tensor, novel_rows: Tensor) -> Tensor:
    """The mean over all pairs of a base row and a novel row, from logits [..., Nb, C] and [..., Nn, C].

    Each product of one row's probabilities and another's logarithms averages to the product of two batch means.
    """
    log_p, log_q = base_rows.log_softmax(-1), novel_rows.log_softmax(-1)
    p, q = log_p.exp(), log_q.exp()
    own = (p * log_p).mean(-2) + (q * log_q).mean(-2)
    crossed = p.mean(-2) * log_q.mean(-2) + q.mean(-2) * log_p.mean(-2)
    return (own - crossed).sum(-1).mean() / 2


def between_views(logits: Tensor) -> Tensor:
    """Between the first two views of each row, from logits [..., V, N, C], over the number of classes."""
    log_p, log_q = logits.log_softmax(-1).unbind(-3)[:2]
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).mean() / 2
