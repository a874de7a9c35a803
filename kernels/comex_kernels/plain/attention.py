"""Class attention in plain torch. `comex_kernels.attention_op` documents and checks the arguments."""

import torch
from torch import Tensor

from comex_kernels.plain.heads import matmul, widen


def class_attention(queries: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
    own = tokens[rows].to(torch.promote_types(widen(queries).dtype, tokens.dtype))
    return matmul(matmul(queries, own.mT).softmax(-1), own)
