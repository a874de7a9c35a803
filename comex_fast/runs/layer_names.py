"""A run stores its encoder's weights under the names that transformers gave them, and its releases differ in those.

A layer that a release has split in two, as in DINOv2-giant's MLP, is not translated.
"""

from collections.abc import Iterable

from torch import Tensor

# From the earlier name to the later one. An attention's output comes before the block's.
_RENAMED = {
    ".encoder.layer.": ".layers.",
    ".attention.attention.query.": ".attention.q_proj.",
    ".attention.attention.key.": ".attention.k_proj.",
    ".attention.attention.value.": ".attention.v_proj.",
    ".attention.output.dense.": ".attention.o_proj.",
    ".intermediate.dense.": ".mlp.fc1.",
    ".output.dense.": ".mlp.fc2.",
    ".vision_model.": ".",
}


def under_names(stored: dict[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
    """Each stored tensor, under the one of `names` that means the same layer."""
    own = {_later(name): name for name in names}
    return {own.get(_later(name), name): tensor for name, tensor in stored.items()}


def _later(name: str) -> str:
    for earlier, later in _RENAMED.items():
        name = name.replace(earlier, later)
    return name
