"""torch's layers, which run our kernels where those serve and else torch's own forward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .ops import convolution
from .ops.group_norm import group_norm
from .runtime import PLAIN_TYPES, backends, is_exporting, is_observed, is_transformed

__all__ = ["Conv2d", "GroupNorm", "Linear"]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class GroupNorm(nn.GroupNorm):
    """Takes `group_norm`'s keywords too, such as `silu`, `scale` and `shift`, and fuses them."""

    def forward(self, input: Tensor, **fused: Any) -> Any:
        weight, bias = self.weight, self.bias
        arguments = (input, self.num_groups, weight, bias, self.eps)
        if fused:
            plain = all(type(tensor) in PLAIN_TYPES for tensor in (input, weight, bias))
            return group_norm(*arguments, **fused, portable=not plain or is_exporting())
        serves = _kernels_can_read(input, weight, bias) and _is_image(input, self.num_channels)
        if serves and not input.is_contiguous():  # Ours would copy that twice.
            dtypes = {parameter.dtype for parameter in (weight, bias) if parameter is not None}
            if dtypes <= {input.dtype} or dtypes <= {torch.float32}:
                return group_norm(*arguments)
        return F.group_norm(*arguments)


class Conv2d(nn.Conv2d):
    """Our kernels serve channels-last images, at 1×1 and at a padded 3×3 of stride 1 or 2."""

    def forward(self, input: Tensor) -> Tensor:
        if (
            _kernels_can_read(input)
            and _is_image(input, self.in_channels)
            and self.stride in ((1, 1), (2, 2))
            and self.padding in ((self.kernel_size[0] // 2,) * 2, "same")
            and (self.dilation, self.groups, self.padding_mode) == ((1, 1), 1, "zeros")
            and not is_parametrized(self)  # Reading such a weight twice could change it.
        ):
            scheme = convolution.Scheme.REDUCE if self.stride == (2, 2) else None
            if (y := _by_kernels(input, self.weight, self.bias, scheme)) is not None:
                return y
        return super().forward(input)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        fits = _kernels_can_read(input) and input.shape[-1:] == weight.shape[1:]
        y = _by_kernels(input, weight, bias, None) if fits else None
        return F.linear(input, weight, bias) if y is None else y


def _kernels_can_read(*tensors: Tensor | None) -> bool:
    if is_observed() or is_transformed():
        return False
    for t in tensors:
        plain = t is None or (type(t) in PLAIN_TYPES and t.is_cpu and t.dtype in _DTYPES)
        if not plain or (t is not None and (t.layout is not torch.strided or t.is_nested)):
            return False
    return backends.is_chosen("cpu")


def _is_image(x: Tensor, channels: int) -> bool:
    """Whether `x` is a batch of channels-last images that is not empty."""
    fits = x.dim() == 4 and x.shape[1] == channels and x.numel() > 0
    return fits and x.is_contiguous(memory_format=torch.channels_last)


def _by_kernels(x: Tensor, weight: Tensor, bias: Tensor | None, scheme: Any) -> Tensor | None:
    if not _kernels_can_read(weight, bias):
        return None
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
    elif (dtype := x.dtype) != weight.dtype or (bias is not None and bias.dtype != dtype):
        return None
    layer = convolution.layer_for(weight, dtype, scheme)
    return None if layer is None else convolution.apply(layer, x.to(dtype), weight, bias)
