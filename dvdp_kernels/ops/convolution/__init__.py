"""Convolutions, by Winograd's method, and linear layers on a CPU.

The kernels read float32 weights as they are, whatever the dtype of the arithmetic.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import PLAIN_TYPES, backends, is_observed, is_transformed
from ...runtime.cpu import AVX512, AVX512_BF16, BASELINE, extension, instruction_set
from ...runtime.torch_private import repeatable_conv_transpose
from .autograd import Derivatives, apply
from .cpu import Convolution, Layer, freeze
from .onednn import onednn_serves, pack_convolution, pack_linear
from .operands import Scheme, fits
from .reference import fold

__all__ = [
    "Convolution",
    "Derivatives",
    "Layer",
    "Scheme",
    "apply",
    "dtype_for",
    "enlarge",
    "fold",
    "freeze",
    "is_emulated",
    "kernel_for",
    "layer_for",
    "onednn_serves",
    "pack_convolution",
    "pack_linear",
    "scratch_bytes",
    "widened",
]

_CAPABILITIES = torch.cpu.get_capabilities()
HAS_AMX = bool(_CAPABILITIES.get("amx_tile"))
_NATIVE = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}
_CAST = (torch.float32, *_NATIVE)  # by autocast
_FEWEST_FOLDED_PIXELS = 4096
_cached_layer = functools.cache(Layer)


@functools.cache
def is_emulated(dtype: torch.dtype) -> bool:
    """Whether this is an x86 processor on which products in `dtype` are slower than in float32."""
    native = _NATIVE.get(dtype)
    return (
        native is not None and "sse2" in _CAPABILITIES and not any(map(_CAPABILITIES.get, native))
    )


def kernel_for(dtype: torch.dtype) -> int | None:
    """The instruction set whose kernels serve this dtype, unless oneDNN can use AMX for it."""
    best = instruction_set() if backends.is_chosen("cpu") else BASELINE
    if (dtype is torch.float32 or is_emulated(dtype)) and best > BASELINE:
        return min(best, AVX512)
    return best if dtype is torch.bfloat16 and best == AVX512_BF16 and not HAS_AMX else None


def scratch_bytes() -> int:
    """The memory that the kernels keep for this thread, outside torch's allocator."""
    return int(extension().convolution.scratch_bytes())


def layer_for(weight: Tensor, dtype: torch.dtype, scheme: Scheme | None = None) -> Layer | None:
    """The kernels that apply `weight` in `dtype`, or None if torch must.

    The default scheme keeps the image's size.
    """
    if not weight.is_cpu or is_observed() or is_transformed():
        return None
    shape = weight.shape
    if scheme is None:
        scheme = Scheme.SAME if shape[2:] == (3, 3) else Scheme.POINTWISE
    if type(weight) in PLAIN_TYPES and fits(shape, scheme) and (kernel := kernel_for(dtype)):
        return _cached_layer(kernel, scheme, shape, dtype)
    return None


def dtype_for(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """The dtype in which torch would apply a layer, or None if it should judge these operands."""
    on_cpu, dtype = x.is_cpu, x.dtype
    casts = torch.is_autocast_enabled(kind := "cpu" if on_cpu else "cuda")
    for t in (weight,) if bias is None else (weight, bias):
        plain = type(t) in PLAIN_TYPES and t.layout is torch.strided and t.is_cpu is on_cpu
        if not plain or (t.dtype is not dtype and not (casts and t.dtype in _CAST)):
            return None
    return torch.get_autocast_dtype(kind) if casts else dtype


def widened(
    function: Callable[..., Tensor], dtype: torch.dtype, *operands: Tensor | None
) -> Tensor:
    """`function` in float32 on a CPU, with its result rounded to `dtype`."""
    with torch.autocast("cpu", enabled=False):
        return function(*(None if t is None else t.float() for t in operands)).to(dtype)


def enlarge(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Nearest upsampling and a padded 3×3 convolution, or None if torch's two steps are better."""
    if (dtype := dtype_for(x, weight, bias)) is None:
        return None
    x = x.to(dtype, memory_format=torch.channels_last)
    if layer := layer_for(weight, dtype, Scheme.ENLARGE):
        return apply(layer, x, weight, bias)
    # Folding moves 25 values for each pair of channels, and spares 20 products for each pixel.
    if x.numel() < _FEWEST_FOLDED_PIXELS * x.shape[1] or (x.is_cpu and is_emulated(dtype)):
        return None
    folded = fold(weight).to(dtype, memory_format=torch.channels_last)
    if x.is_cpu:
        return F.conv_transpose2d(x, folded, bias, stride=2, padding=1)
    y = repeatable_conv_transpose(x, folded)
    return y if bias is None else y.add_(bias[:, None, None])
