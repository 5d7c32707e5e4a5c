"""The layers at a fused network's two ends, and what tells a fused layer from a stock one."""

from typing import Any

import torch
from torch import Tensor, nn

import dvdp_kernels as dk
from dvdp_kernels import runtime

_OURS = (dk.nn.__name__, __name__, "dvdp.fusion.blocks")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class FirstConv2d(dk.nn.Conv2d):
    """Between this layer and the last, images are channels-last."""

    def forward(self, input: Tensor) -> Tensor:
        return dk.nn.Conv2d.forward(self, laid_out(input) if kernels_take(input) else input)


class LastConv2d(dk.nn.Conv2d):
    """Returns a contiguous image, since callers may `view` the result."""

    def forward(self, input: Tensor) -> Tensor:
        return dk.nn.Conv2d.forward(self, input).contiguous()


def stock_class(kind: type) -> Any:
    """The class that `fuse` replaced by `kind`, or else `kind` itself."""
    while kind.__module__ in _OURS:
        kind = kind.__bases__[-1]
    return kind


def is_stock_call(layer: nn.Module) -> bool:
    """Whether calling the layer runs only the `forward` that torch or diffusers gave its class."""
    forward = stock_class(type(layer)).forward
    known = getattr(forward, "__module__", "").startswith(("torch.nn.", "diffusers."))
    return known and not runtime.is_hooked(layer)


def kernels_take(x: Any) -> bool:
    """A compiler or a tracer is shown the stock model, which it can fuse for itself."""
    if runtime.is_observed() or runtime.is_transformed() or type(x) is not Tensor:
        return False
    return x.dim() in (3, 4) and x.dtype in _DTYPES and (x.is_cpu or x.is_cuda) and x.numel() > 0


def laid_out(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
