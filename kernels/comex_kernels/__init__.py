"""The four operations of a ComEx step, each as fused Triton kernels and in plain torch."""

from comex_kernels.backends import Backend
from comex_kernels.ops import cosine_logits, queue_aggregate, sinkhorn, swapped_cross_entropy

__all__ = ["Backend", "cosine_logits", "queue_aggregate", "sinkhorn", "swapped_cross_entropy"]
