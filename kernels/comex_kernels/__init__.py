"""The operations of a ComEx step, from decoded pictures to the loss, each as fused kernels and in plain torch."""

from comex_kernels.attention_op import class_attention
from comex_kernels.backends import Backend
from comex_kernels.colour_rows import Shares, pack_colours
from comex_kernels.image_ops import colour_views, resized_crops
from comex_kernels.layer_ops import norm_add_relu, norm_relu, norm_relu_pool, stem_convolution
from comex_kernels.ops import cosine_logits, pack_queue, queue_aggregate, sinkhorn, swapped_cross_entropy

__all__ = [
    "Backend",
    "Shares",
    "class_attention",
    "colour_views",
    "cosine_logits",
    "norm_add_relu",
    "norm_relu",
    "norm_relu_pool",
    "pack_colours",
    "pack_queue",
    "queue_aggregate",
    "resized_crops",
    "sinkhorn",
    "stem_convolution",
    "swapped_cross_entropy",
]
