"""A DINOv2's class token, with less work than its own `forward` spends on it."""

from typing import Any

import torch
from torch import Tensor, nn

import dvdp_kernels as dk
from dvdp_kernels.ops.attention import attend_to


def use_our_linears(model: nn.Module) -> None:
    for layer in _linears(model):
        layer.__class__ = dk.nn.Linear


@torch.no_grad()
def class_token(model: Any, pixels: Tensor) -> Tensor:
    """The `pooler_output` of transformers' model, up to rounding."""
    tokens, layers = model.embeddings(pixels), model.encoder.layer
    heads = model.config.num_attention_heads
    for layer in layers:
        # Their names differ between versions of transformers, but not their order.
        query, key, value, out = _linears(layer.attention)
        normal = asking = layer.norm1(tokens)
        if layer is layers[-1]:  # Nothing reads the patches' results.
            tokens, asking = tokens[:, :1], normal[:, :1]
        parts = query(asking), key(normal), value(normal)
        mixed = attend_to(*(part.unflatten(2, (heads, -1)) for part in parts))
        tokens.addcmul_(out(mixed), layer.layer_scale1.lambda1)
        tokens.addcmul_(_mlp(layer, model.config, layer.norm2(tokens)), layer.layer_scale2.lambda1)
    return model.layernorm(tokens[:, 0])  # type: ignore[no-any-return]


def _linears(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def _mlp(layer: Any, config: Any, tokens: Tensor) -> Tensor:
    if config.use_swiglu_ffn or config.hidden_act != "gelu":
        return layer.mlp(tokens)  # type: ignore[no-any-return]
    widen, narrow = _linears(layer.mlp)
    return narrow(torch.ops.aten.gelu_(widen(tokens)))  # type: ignore[no-any-return]
