"""The UNet's residual and attention blocks."""

from typing import TypeVar

from torch import Tensor, nn

from dvdp.unet.config import UNetConfig
from dvdp.unet.fast.weights import Stream, Weights
from dvdp_kernels.ops.attention import attend

Layer = TypeVar("Layer", bound=nn.Module)


def zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Attention(nn.Module):
    def __init__(self, features: int, config: UNetConfig) -> None:
        super().__init__()
        self.heads = max(1, features // config.head_channels)
        self.norm = nn.GroupNorm(config.groups, features)
        self.qkv = nn.Linear(features, 3 * features)
        self.out = zeroed(nn.Linear(features, features))

    def forward(self, weights: Weights, h: Stream) -> Stream:
        qkv, x = weights.project(self.norm, h, self.qkv)
        return weights.add_linear(self.out, attend(qkv.unflatten(2, (3, self.heads, -1))), x)


class Block(nn.Module):
    """A residual block with scale-shift normalisation, and attention after it if `attend`."""

    def __init__(self, inputs: int, features: int, attend: bool, config: UNetConfig) -> None:
        super().__init__()
        self.features, self.dropout = features, config.dropout
        self.norm1 = nn.GroupNorm(config.groups, inputs)
        self.conv1 = nn.Conv2d(inputs, features, 3, padding=1)
        self.norm2 = nn.GroupNorm(config.groups, features)
        self.conv2 = zeroed(nn.Conv2d(features, features, 3, padding=1))
        self.shortcut = nn.Conv2d(inputs, features, 1, bias=False) if inputs != features else None
        self.attention = Attention(features, config) if attend else None

    def forward(
        self,
        weights: Weights,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        skip: Tensor | None,
        scale: Tensor,
        shift: Tensor,
        dropout_seed: Tensor | None,
    ) -> tuple[Stream, Tensor]:
        """The block's output, and its input added up. `checkpoint` wants the stream unpacked."""
        h = Stream(x, bias, residual)
        h, entered = weights.normalise(self.norm1, h, self.conv1, keep=True, skip=skip, silu=True)
        h = weights.join(
            self.norm2,
            h,
            self.conv2,
            entered,
            self.shortcut,
            scale=scale,
            shift=shift,
            silu=True,
            dropout=0.0 if dropout_seed is None else self.dropout,
            dropout_seed=dropout_seed,
        )
        return h if self.attention is None else self.attention(weights, h), entered
