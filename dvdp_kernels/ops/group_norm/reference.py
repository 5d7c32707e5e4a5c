"""`group_norm` in plain torch, on any device. It defines the op."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.dtypes import arithmetic_dtype
from .operands import Backward, Forward, Gradients, Operands, Options, result_dtype

_LOW_32 = 2**32 - 1


def evaluate(operands: Operands, options: Options) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The result, the sum and the statistics, differentiable in every way that torch offers."""
    total = _sum(operands, options)
    normal, *statistics = _normalise(total, options)
    dtype = result_dtype(operands)
    return activate(normal, operands, options).to(dtype), total.to(dtype), statistics


def activate(normal: Tensor, operands: Operands, options: Options) -> Tensor:
    """All that follows the normalisation itself."""
    y = _modulate(normal, operands)
    return _drop(F.silu(y) if options.silu else y, operands, options)


def gradients(
    operands: Operands, options: Options, y_grad: Tensor, sum_grad: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The sum's gradient, and per sample those of x_bias, weight, bias, scale and shift."""
    normal, _, inverse_std = _normalise(_sum(operands, options), options)
    grad = _drop(y_grad.to(normal.dtype), operands, options)
    if options.silu:
        z = _modulate(normal, operands)
        grad = grad * z.sigmoid() * (1 + z * (1 - z.sigmoid()))
    one = normal.new_ones(normal.shape[1])
    weight = one if operands.weight is None else operands.weight.to(one.dtype)
    bias = 0 * one if operands.bias is None else operands.bias.to(one.dtype)
    factor = one if operands.scale is None else 1 + operands.scale.to(one.dtype)
    inner = grad * _spread(weight * factor * inverse_std, grad)
    total_grad = inner - _spread(_group_mean(inner, options), grad)
    total_grad = total_grad - normal * _spread(_group_mean(inner * normal, options), grad)
    if sum_grad is not None:
        total_grad = total_grad + sum_grad
    plain, along, through = (_rows(v).sum(2) for v in (grad, grad * normal, total_grad))
    sums = (through, factor * along, factor * plain, weight * along + bias * plain, plain)
    return total_grad.to(y_grad.dtype), torch.stack(sums)


def prepare_forward(_: Operands, options: Options) -> Forward:
    def run(operands: Operands, y: Tensor, total: Tensor | None, statistics: Tensor | None) -> None:
        result, summed, moments = evaluate(operands, options)
        y.copy_(result)
        if total is not None:
            total.copy_(summed)
        if statistics is not None:  # For the other back ends: backward works them out again.
            statistics.copy_(torch.stack(moments, 1))

    return run


def prepare_backward(_: Operands, options: Options, own: int) -> Backward:
    def run(operands: Operands, statistics: Tensor, grads: Gradients) -> Tensor:
        total_grad, sums = gradients(operands, options, grads.y_grad, grads.sum_grad)
        grads.x_grad.copy_(total_grad[:, :own])
        if grads.skip_grad is not None:
            grads.skip_grad.copy_(total_grad[:, own:])
        if grads.y is not None:
            grads.y.copy_(evaluate(operands, options)[0])
        return sums

    return run


def _spread(table: Tensor, image: Tensor) -> Tensor:
    return table.to(image.dtype).reshape(*table.shape, *[1] * (image.dim() - 2))


def _rows(image: Tensor) -> Tensor:
    return image.reshape(*image.shape[:2], math.prod(image.shape[2:]))


def _group_mean(image: Tensor, options: Options) -> Tensor:
    """Shape (N, C): the mean of each channel's group."""
    samples, channels = image.shape[:2]
    means = _rows(image).mean(2).reshape(samples, options.groups, channels // options.groups)
    return means.mean(2, keepdim=True).expand_as(means).reshape(samples, channels)


def _sum(operands: Operands, options: Options) -> Tensor:
    dtype = result_dtype(operands)
    total = operands.x.to(arithmetic_dtype(dtype))
    if operands.x_bias is not None:
        total = total + _spread(operands.x_bias, total)
    if operands.residual is not None:
        total = total + operands.residual
    if operands.skip is not None:
        total = torch.cat([total, operands.skip.to(total.dtype)], 1)
    # A sum that is stored is normalised as stored, so that backward sees the same values.
    return total.to(dtype).to(total.dtype) if options.keep_sum else total


def _normalise(total: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    mean = _group_mean(total, options)
    centred = total - _spread(mean, total)
    inverse_std = (_group_mean(centred * centred, options) + options.eps).rsqrt()
    return centred * _spread(inverse_std, total), mean, inverse_std


def _modulate(y: Tensor, operands: Operands) -> Tensor:
    if operands.weight is not None:
        y = y * _spread(operands.weight, y)
    if operands.bias is not None:
        y = y + _spread(operands.bias, y)
    if operands.scale is not None:
        y = y * (1 + _spread(operands.scale, y))
    return y if operands.shift is None else y + _spread(operands.shift, y)


def _drop(y: Tensor, operands: Operands, options: Options) -> Tensor:
    """Drops by a hash of the seed and the position, counted with the channels innermost."""
    seed = operands.dropout_seed
    if seed is None:
        return y
    positions = torch.arange(y.numel(), device=y.device)
    bits = positions.view(y.shape[0], *y.shape[2:], y.shape[1]).movedim(-1, 1)
    salt = ((seed & _LOW_32) * 0x61C88647 + (seed >> 32) * 0x2545F491) & _LOW_32
    bits = (bits + salt) & _LOW_32
    bits = ((bits ^ bits >> 16) * 0x21F0AAAD ^ salt) & _LOW_32
    bits = (bits ^ bits >> 15) * 0x735A2D97 & _LOW_32
    return torch.where(bits >> 8 >= options.drop_below, y * options.keep_gain, 0)
