"""The torch backend, with the same functions as `comex_kernels.fused`."""

# ruff: noqa: F401
from comex_kernels.plain.attention import class_attention
from comex_kernels.plain.colour import colour_views
from comex_kernels.plain.crops import resized_crops
from comex_kernels.plain.heads import (
    MIXTURE_FLOOR,
    NORM_FLOOR,
    cosine_logits,
    pack_queue,
    queue_aggregate,
    swapped_cross_entropy,
)
from comex_kernels.plain.layers import norm_add_relu, norm_relu, norm_relu_pool, stem_convolution
from comex_kernels.plain.sinkhorn_knopp import sinkhorn
