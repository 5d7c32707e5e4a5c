"""The UNet's convolutions, linear layers and attention on a CPU. Not a public op.

The kernels read float32 weights as they are, whatever the dtype of the arithmetic.
"""

import functools

import torch
from torch import Tensor

from .. import backends, modes
from . import attention, extension
from .autograd import Derivatives, apply, gradients_into
from .extension import available, scratch_bytes
from .layer import Convolution, Layer, Scheme, fits, freeze

__all__ = [
    "Convolution",
    "Derivatives",
    "Layer",
    "Scheme",
    "apply",
    "attend",
    "available",
    "extension",
    "freeze",
    "gradients_into",
    "kernel_for",
    "layer_for",
    "scratch_bytes",
]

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
    elif dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported():
        wanted = ("avx512bf16",)
    return next((name for name in wanted if name in available()), None)


def layer_for(weight: Tensor, dtype: torch.dtype, scheme: Scheme | None = None) -> Layer | None:
    """The kernels that apply `weight` in `dtype`, or None if torch must.

    The default scheme keeps the image's size.
    """
    if not weight.is_cpu or modes.is_observed() or modes.is_transformed():
        return None
    shape = weight.shape
    if scheme is None:
        scheme = Scheme.SAME if shape[2:] == (3, 3) else Scheme.POINTWISE
    if type(weight) in modes.PLAIN_TYPES and fits(shape, scheme) and (kernel := kernel_for(dtype)):
        return _cached_layer(kernel, scheme, shape)
    return None


def attend(qkv: Tensor) -> Tensor | None:
    """`attention.attend`, or None if torch must. It has no gradient."""
    if not qkv.is_cpu or type(qkv) is not Tensor or modes.is_observed() or modes.is_transformed():
        return None
    kernel = kernel_for(qkv.dtype)
    return None if kernel is None or qkv.requires_grad else attention.attend(kernel, qkv)
