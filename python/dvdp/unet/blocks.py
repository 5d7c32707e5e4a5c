"""The UNet's residual and attention blocks."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dvdp.unet.config import UNetConfig
from dvdp_kernels.nn import Conv2d, GroupNorm, Linear
from dvdp_kernels.ops.attention import attend

Layer = TypeVar("Layer", bound=nn.Module)


def zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Attention(nn.Module):
    """Self-attention over an image's pixels, added to the image."""

    def __init__(self, features: int, config: UNetConfig) -> None:
        super().__init__()
        self.heads = max(1, features // config.head_channels)
        self.norm = GroupNorm(config.groups, features)
        self.qkv = Linear(features, 3 * features)
        self.out = zeroed(Linear(features, features))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).permute(0, 2, 3, 1).flatten(1, 2)
        mixed = attend(self.qkv(tokens).unflatten(2, (3, self.heads, -1)))
        return x + self.out(mixed).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


class Block(nn.Module):
    """A residual block with scale-shift normalisation, and attention after it if `attends`."""

    def __init__(self, inputs: int, features: int, attends: bool, config: UNetConfig) -> None:
        super().__init__()
        self.features = features
        self.norm1 = GroupNorm(config.groups, inputs)
        self.conv1 = Conv2d(inputs, features, 3, padding=1)
        self.norm2 = GroupNorm(config.groups, features)
        self.dropout = nn.Dropout(config.dropout)
        self.conv2 = zeroed(Conv2d(features, features, 3, padding=1))
        self.shortcut = Conv2d(inputs, features, 1, bias=False) if inputs != features else None
        self.attention = Attention(features, config) if attends else None

    def forward(
        self, x: Tensor, scale: Tensor, shift: Tensor, skip: Tensor | None = None
    ) -> Tensor:
        """`scale` and `shift` are (N, features). `skip` is concatenated to `x`."""
        if skip is not None:
            x = torch.cat([x, skip], 1)
        h = self.conv1(F.silu(self.norm1(x)))
        h = self.norm2(h) * (1 + scale[..., None, None]) + shift[..., None, None]
        h = self.conv2(self.dropout(F.silu(h)))
        x = h + (x if self.shortcut is None else self.shortcut(x))
        return x if self.attention is None else self.attention(x)  # type: ignore[no-any-return]
