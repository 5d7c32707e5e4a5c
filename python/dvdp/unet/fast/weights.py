"""The fast path's steps on `group_norm` and a convolution, and where their weights come from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import dvdp_kernels as dk
from dvdp_kernels.ops import convolution
from dvdp_kernels.runtime import channels_last


class Stream(NamedTuple):
    """The activations `x + bias + residual`, left for the next normalisation to add up."""

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None


def scheme_of(layer: Any) -> convolution.Scheme | None:
    """Of one of the UNet's own layers. None is the scheme that keeps the size."""
    return convolution.Scheme.REDUCE if getattr(layer, "stride", None) == (2, 2) else None


class Weights:
    """Applies layers in `dtype`. A parameter with an entry in `stand_ins` is read from there."""

    def __init__(self, dtype: torch.dtype, stand_ins: dict[Tensor, Tensor] | None = None) -> None:
        self.dtype, self.stand_ins = dtype, stand_ins or {}
        # Where backward may write each weight's gradient. A weight's first use takes its place.
        self.places: dict[Tensor, Tensor] = {}
        self._taps: Tensor | None = None

    def read(self, parameter: Any) -> Any:
        return self.stand_ins.get(parameter, parameter) if self.stand_ins else parameter

    def cast(self, parameter: Any) -> Tensor:
        tensor: Tensor = self.read(parameter)
        if tensor.dtype is not self.dtype:
            tensor = tensor.to(self.dtype)
        return channels_last(tensor) if tensor.dim() == 4 else tensor

    def derive(self, method: Callable[[Tensor], Tensor], parameter: Tensor) -> Tensor:
        """One of this object's methods, applied to a parameter. A snapshot keeps the result."""
        return method(parameter)

    def total(self, h: Stream) -> Tensor:
        x = h.x if h.residual is None else h.x + h.residual
        return x if h.bias is None else x + h.bias.to(x.dtype)[:, None, None]

    def _by_winograd(
        self,
        x: Tensor,
        weight: Tensor,
        scheme: convolution.Scheme | None,
        bias: Tensor | None = None,
    ) -> Tensor | None:
        """The layer's result, if our own kernels serve it."""
        if not x.is_cpu or x.dtype is not self.dtype or type(x) is not Tensor:
            return None
        weight = self.read(weight)
        kernels = convolution.layer_for(weight, self.dtype, scheme)
        if kernels is None:
            return None
        return convolution.apply(kernels, x, weight, self.read(bias), self._place(weight))

    def _place(self, weight: Tensor) -> Tensor | None:
        return self.places.pop(weight, None) if self.places else None

    def linear(self, layer: Any, x: Tensor) -> Tensor:
        if (y := self._by_winograd(x, layer.weight, None, layer.bias)) is not None:
            return y
        return F.linear(x, self.cast(layer.weight), self.cast(layer.bias))

    def look_up(self, layer: Any, labels: Tensor) -> Tensor:
        return F.embedding(labels, self.cast(layer.weight))

    def convolve(self, layer: Any, x: Tensor) -> Stream:
        if (y := self._by_winograd(x, layer.weight, scheme_of(layer))) is None:
            y = F.conv2d(x, self.cast(layer.weight), None, layer.stride, layer.padding)
        return Stream(channels_last(y), self.read(layer.bias))

    def enter(self, layer: Any, u: Tensor) -> Stream:
        """The first convolution of a call."""
        return self.convolve(layer, u.to(self.dtype))

    def enlarge(self, layer: Any, x: Tensor) -> Stream:
        """Nearest upsampling, then `layer`, in at most 4/9 of the arithmetic."""
        if (y := self._by_winograd(x, layer.weight, convolution.Scheme.ENLARGE)) is None:
            y = self._spread(x, self.derive(self._fold, layer.weight))
        return Stream(channels_last(y), self.read(layer.bias))

    def _spread(self, x: Tensor, folded: Tensor) -> Tensor:
        return F.conv_transpose2d(x, folded, stride=2, padding=1)

    def _fold(self, parameter: Tensor) -> Tensor:
        """`convolution.fold`, as one matrix product."""
        weight = self.cast(parameter)
        if self._taps is None:
            each = torch.eye(9, dtype=self.dtype, device=weight.device).view(1, 9, 3, 3)
            self._taps = convolution.fold(each).reshape(9, 16).T
        rows = weight.permute(1, 2, 3, 0).contiguous().flatten(1, 2)
        folded = torch.bmm(self._taps.expand(len(rows), 16, 9), rows)
        return folded.unflatten(1, (4, 4)).permute(0, 3, 1, 2)

    def _filters(self, parameter: Tensor) -> Tensor:
        weight: Tensor = self.read(parameter)
        return weight if convolution.layer_for(weight, self.dtype) else self.cast(parameter)

    def normalise(
        self, norm: Any, h: Stream, conv: Any = None, *, keep: bool = False, **options: Any
    ) -> tuple[Stream, Any]:
        """`conv(norm(h))`, with `dk.group_norm`'s options, and with `keep` the sum of `h` too."""
        fused = conv is not None and torch.is_grad_enabled()
        results: Any = dk.group_norm(
            h.x,
            norm.num_groups,
            self.read(norm.weight),
            self.read(norm.bias),
            norm.eps,
            x_bias=h.bias,
            residual=h.residual,
            conv_weight=self._filters(conv.weight) if fused else None,
            conv_weight_grad=self._place(self.read(conv.weight)) if fused else None,
            return_sum=keep,  # type: ignore[call-overload]
            **options,
        )
        y, total = results if keep else (results, None)
        if conv is None or fused:
            return Stream(y, self.read(conv.bias) if fused else None), total
        return self.convolve(conv, y), total

    def join(
        self, norm: Any, h: Stream, conv: Any, entered: Any, shortcut: Any, **options: Any
    ) -> Stream:
        """`conv(norm(h)) + shortcut(entered)`, where `entered` is a sum that `normalise` kept."""
        h, _ = self.normalise(norm, h, conv, **options)
        bypass = entered if shortcut is None else self.convolve(shortcut, entered).x
        return Stream(h.x, h.bias, bypass)

    def project(self, norm: Any, h: Stream, layer: Any) -> tuple[Tensor, Tensor]:
        """`layer(norm(h))` as (N, pixels, features), and the sum of `h`."""
        normal, x = self.normalise(norm, h, keep=True)
        return self.linear(layer, normal.x.permute(0, 2, 3, 1).flatten(1, 2)), x

    def add_linear(self, layer: Any, tokens: Tensor, x: Tensor) -> Stream:
        """`layer(tokens) + x`, for an image `x` with a pixel for each token."""
        return Stream(as_image(self.linear(layer, tokens), x), None, x)


def as_image(tokens: Tensor, like: Tensor) -> Tensor:
    return tokens.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)
