"""torch's layers, which run our kernels where those serve and else torch's own forward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .ops import convolution
from .ops.convolution import Scheme
from .ops.group_norm import group_norm
from .runtime import PLAIN_TYPES, backends, is_exporting, is_observed, is_transformed

__all__ = ["Conv2d", "GroupNorm", "Linear"]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_ON_GPU = ("auto", "cuda", "triton")
# Fewer rows than this do not repay laying the weight out for our kernel.
_FEWEST_ROWS = 16
# On fewer contiguous values, autograd's Python costs more than our normalization saves.
_FEWEST_TRAINED_VALUES = 2**18


class GroupNorm(nn.GroupNorm):
    """Takes `group_norm`'s keywords too, such as `silu`, `scale` and `shift`, and fuses them."""

    def forward(self, input: Tensor, **fused: Any) -> Any:
        weight, bias = self.weight, self.bias
        settings = (self.num_groups, weight, bias, self.eps)
        if fused:
            plain = all(type(tensor) in PLAIN_TYPES for tensor in (input, weight, bias))
            return group_norm(input, *settings, **fused, portable=not plain or is_exporting())
        if _kernels_can_read(input, weight, bias) and input.shape[1:2] == (self.num_channels,):
            if input.is_cuda and torch.is_autocast_enabled("cuda"):
                return group_norm(input.float(), *settings)  # As autocast does for torch's.
            dtypes = {parameter.dtype for parameter in (weight, bias) if parameter is not None}
            small = input.is_contiguous() and input.numel() < _FEWEST_TRAINED_VALUES
            if not (small and torch.is_grad_enabled()) and (
                dtypes <= {input.dtype} or dtypes <= {torch.float32}
            ):
                return group_norm(input, *settings)
        return F.group_norm(input, *settings)

    def why_not_fused(self) -> str | None:
        """Why this layer would leave its work to torch, on its device and in its dtype."""
        return None if self.weight is None else _why_unreadable(self.weight)


class Conv2d(nn.Conv2d):
    """Our kernels serve channels-last images, at 1×1 and at a padded 3×3 of stride 1 or 2."""

    def forward(self, input: Tensor) -> Tensor:
        # A parametrized weight is a property, and reading it twice could change it.
        if _kernels_can_read(input) and input.is_cpu and not hasattr(type(self), "weight"):
            weight, bias = self.weight, self.bias
            if dtype := convolution.dtype_for(input, weight, bias):
                served = _is_image(input, self.in_channels) and _has_our_geometry(self)
                if served and (layer := convolution.layer_for(weight, dtype, _scheme(self))):
                    return convolution.apply(layer, input.to(dtype), weight, bias)
                if convolution.is_emulated(dtype):
                    return convolution.widened(self._conv_forward, dtype, input, weight, bias)
        return nn.Conv2d.forward(self, input)

    def why_not_fused(self) -> str | None:
        """Why this layer would leave its work to torch, on its device and in its dtype."""
        if not _has_our_geometry(self):
            return "our kernels serve only 1×1 and evenly zero-padded 3×3 convolutions"
        return _why_no_kernel(self.weight, _scheme(self))


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        fits = _kernels_can_read(input) and input.is_cpu and input.shape[-1:] == weight.shape[1:]
        if fits and (dtype := convolution.dtype_for(input, weight, bias)):
            emulated = convolution.is_emulated(dtype)
            repays = dtype is not torch.float32 or input.numel() >= _FEWEST_ROWS * weight.shape[1]
            if repays and (layer := convolution.layer_for(weight, dtype)):
                return convolution.apply(layer, input.to(dtype), weight, bias)
            if emulated:
                return convolution.widened(F.linear, dtype, input, weight, bias)
        return F.linear(input, weight, bias)

    def why_not_fused(self) -> str | None:
        """Why this layer would leave its work to torch, on its device and in its dtype."""
        return _why_no_kernel(self.weight, None)


def _kernels_can_read(*tensors: Tensor | None) -> bool:
    if is_observed() or is_transformed():
        return False
    for t in tensors:  # noqa: SIM110, since a generator would cost a small layer time
        if t is not None and (_why_unreadable(t) or not t.numel()):
            return False
    return True


def _why_unreadable(t: Tensor) -> str | None:
    if type(t) not in PLAIN_TYPES or t.layout is not torch.strided or t.is_nested:
        return "its tensors are quantized, sparse or of another subclass"
    if t.dtype not in _DTYPES:
        return f"we have no kernel for {t.dtype}"
    if backends.is_chosen("cpu") if t.is_cpu else t.is_cuda and backends.requested in _ON_GPU:
        return None
    return f"no backend of ours is in use on {t.device.type}"


def _why_no_kernel(weight: Tensor, scheme: Scheme | None) -> str | None:
    if (reason := _why_unreadable(weight)) or convolution.layer_for(weight, weight.dtype, scheme):
        return reason
    if weight.is_cuda or convolution.kernel_for(weight.dtype) is None:
        return "torch's own matrix kernels serve this hardware"
    return "our kernels need channel counts that are multiples of 16, and 1×1 or 3×3 filters"


def _is_image(x: Tensor, channels: int) -> bool:
    """Whether `x` is a batch of channels-last images."""
    fits = x.dim() == 4 and x.shape[1] == channels
    return fits and x.is_contiguous(memory_format=torch.channels_last)


def _has_our_geometry(conv: nn.Conv2d) -> bool:
    return (
        conv.stride in ((1, 1), (2, 2))
        and conv.padding in ((conv.kernel_size[0] // 2,) * 2, "same")
        and (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
    )


def _scheme(conv: nn.Conv2d) -> Scheme | None:
    return Scheme.REDUCE if conv.stride == (2, 2) else None
