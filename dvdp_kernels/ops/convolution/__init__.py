"""Convolutions, by Winograd's method, and linear layers on a CPU.

The kernels read float32 weights as they are, whatever the dtype of the arithmetic.
"""

import functools

import torch
from torch import Tensor

from ...runtime import PLAIN_TYPES, backends, is_observed, is_transformed
from .autograd import Derivatives, apply
from .cpu import Convolution, Layer, Scheme, fits, freeze
from .extension import MULTIPLE, available, scratch_bytes
from .onednn import onednn_serves, pack_convolution, pack_linear

__all__ = [
    "HAS_AMX",
    "MULTIPLE",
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


def kernel_for(dtype: torch.dtype) -> str | None:
    """The best kernel that this processor has, unless oneDNN can use AMX for this dtype."""
    return _kernel_for(dtype, backends.requested)


@functools.cache
def _kernel_for(dtype: torch.dtype, backend: str) -> str | None:
    if backend not in ("auto", "cpu"):
        return None
    wanted: tuple[str, ...] = ()
    if dtype == torch.float32:
        wanted = ("avx512", "avx2")
    elif dtype == torch.bfloat16 and not HAS_AMX:
        wanted = ("avx512bf16",)
    return next((name for name in wanted if name in available()), None)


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
