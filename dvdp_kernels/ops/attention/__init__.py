"""Attention without a mask, as the blocks of UNets use it."""

from torch import Tensor

from ...runtime import is_observed, is_transformed
from .. import convolution
from . import cpu, reference

__all__ = ["attend", "attend_to"]


def attend(qkv: Tensor) -> Tensor:
    """Self-attention, from (N, tokens, 3, heads, depth) to (N, tokens, heads × depth)."""
    # Unbinding makes backward stack the three gradients in the layout of `qkv`.
    return attend_to(*qkv.unbind(2))


def attend_to(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """From three of (N, tokens, heads, depth) to (N, the query's tokens, heads × depth)."""
    parts, dtype = (query, key, value), query.dtype
    plain = all(type(t) is Tensor and t.is_cpu and t.dtype is dtype for t in parts)
    if not plain or is_observed() or is_transformed():
        return reference.attend(*parts)
    if convolution.is_emulated(dtype):
        return convolution.widened(attend_to, dtype, *parts)
    alike = key.shape == value.shape == (len(query), key.shape[1], *query.shape[2:])
    usable = alike and all(t.numel() and not t.requires_grad for t in parts)
    if usable and (kernel := convolution.kernel_for(dtype)):
        return cpu.attend(kernel, *parts)
    return reference.attend(*parts)
