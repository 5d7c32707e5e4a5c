"""The fused convolution in plain torch. It defines the result."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..group_norm.reference import activate
from .operands import Call, Norm, Resampling


def moments_of(image: Tensor) -> Tensor:
    quads = image.double().unflatten(1, (-1, 4)).flatten(2)
    return torch.stack([quads.sum(2), quads.square().sum(2)], 2)


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    groups = torch.cat(norm.moments, 1).unflatten(1, (norm.groups, -1))
    size = 4 * groups.shape[2]
    mean, square = (groups.sum(2) / (size * x[0, 0].numel())).repeat_interleave(size, 1).unbind(2)
    inverse_std = ((square - mean * mean).clamp(min=0) + norm.eps).rsqrt()
    statistics = torch.stack([mean, inverse_std], 1).float()
    if norm.statistics is not None:
        norm.statistics.copy_(statistics)
    mean, inverse_std = statistics[..., None, None].unbind(1)
    return activate((x - mean) * inverse_std, norm.operands(x), norm.options).to(x.dtype)


def convolve(call: Call, out: Tensor, overlap: bool) -> None:
    with torch.autocast(out.device.type, enabled=False):
        x, weight = torch.cat(call.inputs, 1), call.weight.float()
        x = (x if call.norm is None else _normalise(x, call.norm)).float()
        if call.resampling is Resampling.ENLARGE:
            y = F.conv_transpose2d(x, weight.transpose(0, 1), call.bias, 2, 1)
        else:
            y = F.conv2d(x, weight, call.bias, call.resampling.value[0], weight.shape[2] // 2)
        if call.bypass_weight is not None:
            y += F.conv2d(torch.cat(call.bypass, 1).float(), call.bypass_weight.float())
    if call.residual is not None:
        y += call.residual
    if call.moments is not None:
        call.moments.add_(moments_of(y))
    out.copy_(y)
