"""Convolutions and their derivatives by torch, on any device. They define the results."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Scheme


def convolve(x: Tensor, weight: Tensor, scheme: Scheme = Scheme.SAME) -> Tensor:
    weight = weight.to(x.dtype)
    if weight.dim() == 2:
        return F.linear(x, weight)
    if scheme is Scheme.ENLARGE:
        x = F.interpolate(x, scale_factor=2.0)
    padding = weight.shape[2] // 2, weight.shape[3] // 2
    return F.conv2d(x, weight, None, 1 + (scheme is Scheme.REDUCE), padding)


def fold(weight: Tensor) -> Tensor:
    """The transposed 4×4 filters, of stride 2, that equal nearest upsampling and these 3×3 ones.

    A small pixel feeds 2×2 large ones, so its filter is the sum of four shifted copies.
    """
    sums = F.avg_pool2d(weight, 2, stride=1, padding=1, divisor_override=1)
    return sums.flip(2, 3).transpose(0, 1)


def gradient(
    of: int, grad: Tensor, x: Tensor, weight: Tensor, stride: int = 1, transposed: bool = False
) -> Tensor:
    """Of the input, which is 0, or of the weight, which is 1."""
    padding = [(side - 1) // 2 for side in weight.shape[2:]]
    rest = (stride, stride), padding, (1, 1), transposed, (0, 0), 1, (of == 0, of == 1, False)
    return torch.ops.aten.convolution_backward.default(grad, x, weight, None, *rest)[of]  # type: ignore[no-any-return]
