"""The Triton backend, with the same functions as `comex_kernels.plain`."""

# ruff: noqa: F401
from comex_kernels.fused.attention import class_attention
from comex_kernels.fused.colour import colour_views
from comex_kernels.fused.cosine import cosine_logits
from comex_kernels.fused.crops import resized_crops
from comex_kernels.fused.cross_entropy import swapped_cross_entropy
from comex_kernels.fused.launch import INTERPRETED
from comex_kernels.fused.norm import norm_add_relu, norm_relu
from comex_kernels.fused.norm_pool import norm_relu_pool
from comex_kernels.fused.queue import pack_queue, queue_aggregate
from comex_kernels.fused.sinkhorn_knopp import sinkhorn
from comex_kernels.fused.stem import stem_convolution
