"""A run's encoder as a program that needs only torch."""

import io
import json

import torch
from torch import Tensor, nn

from comex_fast.encoders.encoder import Encoder


class _Standalone(nn.Module):
    """Floats from 0 to 1 [N, 3, S, S] -> features [N, D]"""

    mean: Tensor
    std: Tensor

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        for name in "mean", "std":
            self.register_buffer(name, torch.tensor(getattr(encoder.preprocessing, name)).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.encoder((images - self.mean) / self.std)


def standalone_encoder(encoder: Encoder) -> bytes:
    """What `torch.export.load` reads. It holds the layers too, so the weights cannot land in another network."""
    size, content = encoder.preprocessing.image_size, io.BytesIO()
    example, batch = torch.zeros(2, 3, size, size), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        _Standalone(encoder).eval().requires_grad_(False), (example,), dynamic_shapes=(batch,)
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has this machine's paths.
    torch.export.save(program, content, extra_files={"preprocessing.json": json.dumps(vars(encoder.preprocessing))})
    return content.getvalue()
