"""Self-attention, as a UNet's blocks use it."""

from torch import Tensor

from ...runtime import is_observed, is_transformed
from .. import convolution
from ..convolution.operands import MULTIPLE
from . import cpu, reference

__all__ = ["attend"]


def attend(qkv: Tensor) -> Tensor:
    """From (N, tokens, 3, heads, depth) to (N, tokens, heads × depth)."""
    if type(qkv) is Tensor and qkv.is_cpu and not (is_observed() or is_transformed()):
        _, tokens, three, _, depth = qkv.shape
        fits = three == 3 and tokens % MULTIPLE == depth % MULTIPLE == 0
        kernel = convolution.kernel_for(qkv.dtype)
        if fits and qkv.numel() and not qkv.requires_grad and kernel:
            return cpu.attend(kernel, qkv)
    return reference.attend(qkv)
