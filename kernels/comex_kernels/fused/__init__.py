"""The Triton backend, with the same four functions as `comex_kernels.plain`."""

from comex_kernels.fused.cosine import cosine_logits
from comex_kernels.fused.cross_entropy import swapped_cross_entropy
from comex_kernels.fused.launch import INTERPRETED
from comex_kernels.fused.queue import queue_aggregate
from comex_kernels.fused.sinkhorn_knopp import sinkhorn

__all__ = ["INTERPRETED", "cosine_logits", "queue_aggregate", "sinkhorn", "swapped_cross_entropy"]
