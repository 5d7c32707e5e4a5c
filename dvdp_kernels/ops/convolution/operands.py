"""The kinds of layer that have kernels, and the form in which those take their operands."""

import enum
import functools

import torch
from torch import Tensor

# Of every count that is summed over or lies in a vector's lanes.
MULTIPLE = 16


class Scheme(enum.IntEnum):
    """As in csrc/convolution/schemes.h."""

    POINTWISE = 0  # a 1×1 convolution, or a linear layer
    SAME = 1  # a padded 3×3 convolution
    ENLARGE = 2  # that, after nearest upsampling
    REDUCE = 3  # that, with stride 2


@functools.cache
def fits(shape: torch.Size, scheme: Scheme) -> bool:
    taps = ((), (1, 1)) if scheme is Scheme.POINTWISE else ((3, 3),)
    channels = len(shape) > 1 and all(n and n % MULTIPLE == 0 for n in shape[:2])
    return channels and shape[2:] in taps


def dense(x: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    if x.dtype is not dtype or not x.is_cpu:
        raise ValueError(f"kernels for {dtype} on a CPU do not fit {x.dtype} on {x.device}")
    return x.contiguous(memory_format=layout).resolve_neg()
