"""A vision transformer's last block, computed for the class token alone from the tokens that the blocks before it give.

Let X be an image's tokens after the block's first layer norm, without its gain g and bias b. For a head with query q,

    u = g * (Wk^T q) / sqrt(d)        the keys' biases are equal for all tokens, and cancel in the softmax
    p = softmax(X u) X                this is `class_attention`, and X needs no gradient
    out = Wv (g * p + b) + bv

So no key and no value is ever computed, and the rest of the block runs on one row. It is exact.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from comex_fast.encoders.encoder import Encoder
from comex_fast.errors import InputError
from comex_kernels import class_attention

# What each part of a block is called in timm, and in the models of transformers.
_NAMES = {
    "first_norm": "norm1 layernorm_before layer_norm1",
    "second_norm": "norm2 layernorm_after layer_norm2",
    "joint": "attn.qkv",
    "query": "attention.q_proj self_attn.q_proj attention.attention.query",
    "key": "attention.k_proj self_attn.k_proj attention.attention.key",
    "value": "attention.v_proj self_attn.v_proj attention.attention.value",
    "out": "attn.proj attention.o_proj self_attn.out_proj attention.output.dense",
    "first_scale": "ls1 layer_scale1",
    "second_scale": "ls2 layer_scale2",
    "mlp": "mlp intermediate",
    "mlp_out": "output.dense",
}


class _Reached(Exception):
    """Ends the encoder's pass at the last block."""


class LastBlock(nn.Module):
    """It shares its weights with the encoder, so training it trains that."""

    first_norm: nn.LayerNorm
    joint: Any
    query: Any
    key: Any
    value: Any
    second_norm: nn.Module
    out: nn.Module
    first_scale: nn.Module
    second_scale: nn.Module
    mlp: nn.Module
    mlp_out: nn.Module

    def __init__(self, encoder: Encoder, name: str) -> None:
        """`name` is the encoder's, for the refusal of one that this does not compute exactly."""
        super().__init__()
        layers = list(encoder.network.modules())
        blocks = [layer for layer in layers if all(_part(layer, own) for own in ("first_norm", "second_norm", "out"))]
        self.attend: Callable[..., Tensor] = partial(class_attention, backend="torch")
        if blocks:
            for own in _NAMES:
                setattr(self, own, _part(blocks[-1], own) or nn.Identity())
            inside = list(blocks[-1].modules())
            after = layers[layers.index(inside[-1]) + 1 :]
            self.last_norms = nn.Sequential(*(layer for layer in after if isinstance(layer, nn.LayerNorm)))
            counts = (getattr(layer, own, 0) for layer in inside for own in ("num_heads", "num_attention_heads"))
            self.heads = next(filter(None, counts), 1)
        if not (blocks and self._equals(encoder)):
            raise InputError(
                f"--recipe tuned cannot tune {name}. It takes a plain vision transformer whose feature is its class "
                "token, as those of DINOv2, DINO and CLIP are. --recipe last-blocks takes any encoder"
            )

    def tokens(self, network: nn.Module, images: Tensor) -> Tensor:
        """[N, T + 1, D]: the standardised tokens, and then the class token as it came."""
        reached = []

        def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
            reached.append(inputs[0].float() if inputs[0].element_size() < 4 else inputs[0])
            raise _Reached

        with self.first_norm.register_forward_pre_hook(stop), suppress(_Reached):
            network(images)
        (hidden,) = reached
        return torch.cat([layer_norm(hidden, hidden.shape[-1:], eps=self.first_norm.eps), hidden[:, :1]], 1)

    def forward(self, store: Tensor, rows: Tensor) -> Tensor:
        """A store of `tokens` [any, T + 1, D], and rows [N] of it -> the encoder's features [N, D]"""
        gain, bias = self.first_norm.weight, self.first_norm.bias
        (query, query_bias), (key, _), (value, value_bias) = self._projections()
        key, value = (weight.unflatten(0, (self.heads, -1)) for weight in (key, value))

        queries = linear(store[rows, 0] * gain + bias, query, query_bias).unflatten(1, (self.heads, -1))
        probes = torch.einsum("nhd,hdc->nhc", queries, key) * (gain * key.shape[1] ** -0.5)
        pooled = self.attend(probes, store[:, :-1], rows) * gain + bias
        attended = torch.einsum("nhc,hdc->nhd", pooled, value).flatten(1)
        attended = attended if value_bias is None else attended + value_bias

        hidden = store[rows, -1].to(gain.dtype) + self.first_scale(self.out(attended))
        return self.last_norms(hidden + self.second_scale(self.mlp_out(self.mlp(self.second_norm(hidden)))))

    def _projections(self) -> list[tuple[Tensor, Tensor | None]]:
        """The weight and the bias of the query, the key and the value."""
        if not isinstance(self.joint, nn.Linear):
            return [(layer.weight, layer.bias) for layer in (self.query, self.key, self.value)]
        biases = [None] * 3 if self.joint.bias is None else self.joint.bias.chunk(3)
        return list(zip(self.joint.weight.chunk(3), biases, strict=True))

    @torch.no_grad()
    def _equals(self, encoder: Encoder) -> bool:
        """Other blocks have parts of the same names, such as those with rotary positions or with normalised keys."""
        size, device = encoder.preprocessing.image_size, next(encoder.parameters()).device
        images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0)).to(device)
        expected = encoder.eval()(images)
        try:
            features = self(self.tokens(encoder.network, images), torch.arange(2, device=device))
        except (RuntimeError, ValueError, AttributeError, TypeError, IndexError):
            return False
        return features.shape == expected.shape and bool((features - expected).norm() <= 1e-4 * expected.norm())


def _part(block: nn.Module, name: str) -> nn.Module | None:
    for path in _NAMES[name].split():
        with suppress(AttributeError):
            return block.get_submodule(path)
    return None
