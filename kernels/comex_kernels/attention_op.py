"""The op that trains a transformer's last block from stored tokens, and the checks that both backends share."""

from torch import Tensor

from comex_kernels import plain
from comex_kernels.backends import Backend, require_indices, select, triton_is_interpreted

_WIDEST_BYTES = 1536
"""Of one token. A program keeps a tile of tokens and all its queries in shared memory."""


def class_attention(queries: Tensor, tokens: Tensor, rows: Tensor, backend: Backend = "auto") -> Tensor:
    """`softmax(queries @ tokens[rows].mT) @ tokens[rows]`, in float32, with gradient to the queries alone.

    `tokens` is a whole store, of any floating type. The kernel reads the `rows` where they lie, and gives NaN for a
    row beyond the store. It takes tokens of up to 1,536 bytes, as ViT-B's are. `auto` leaves wider ones to torch.

    queries [B, H, D], tokens [N, T, D], rows [B] -> [B, H, D]
    """
    implementation = select(backend, queries=queries, tokens=tokens)
    require_indices("rows", rows, queries.device)
    if (queries.ndim, tokens.ndim) != (3, 3) or rows.shape != queries.shape[:1] or queries.shape[2] != tokens.shape[2]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (queries, tokens, rows))
        raise ValueError(f"queries must be [B, H, D], tokens [N, T, D] and rows [B], not {shapes}")
    if tokens.shape[2] * tokens.dtype.itemsize > _WIDEST_BYTES and not triton_is_interpreted():
        if backend == "triton":
            raise ValueError(f"the kernel takes tokens of up to {_WIDEST_BYTES} bytes; use half precision, or torch")
        implementation = plain
    tokens = tokens.detach() if tokens.requires_grad else tokens
    return implementation.class_attention(queries, tokens, rows)
