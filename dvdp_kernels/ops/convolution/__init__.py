"""Convolutions, by Winograd's method, and linear layers on a CPU.

The kernels read float32 weights as they are, whatever the dtype of the arithmetic.
"""

import functools

import torch
from torch import Tensor

from ...runtime import PLAIN_TYPES, backends, is_observed, is_transformed
from ...runtime.cpu import AVX512, AVX512_BF16, BASELINE, extension, instruction_set
from .autograd import Derivatives, apply
from .cpu import Convolution, Layer, freeze
from .onednn import onednn_serves, pack_convolution, pack_linear
from .operands import Scheme, fits

__all__ = [
    "Convolution",
    "Derivatives",
    "Layer",
    "Scheme",
    "apply",
    "freeze",
    "kernel_for",
    "layer_for",
    "onednn_serves",
    "pack_convolution",
    "pack_linear",
    "scratch_bytes",
]

HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_tile"))
_cached_layer = functools.cache(Layer)


def kernel_for(dtype: torch.dtype) -> int | None:
    """The instruction set whose kernels serve this dtype, unless oneDNN can use AMX for it."""
    best = instruction_set() if backends.is_chosen("cpu") else BASELINE
    if dtype is torch.float32 and best > BASELINE:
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
        return _cached_layer(kernel, scheme, shape)
    return None
