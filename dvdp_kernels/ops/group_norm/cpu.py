"""The C++ back end of `group_norm`, on the instruction set of the other ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import backends, cpu
from ...runtime.dtypes import FLOAT_DTYPES
from .operands import Gradients, Operands, Options, ready_image

_extension = backends.load_extension("_group_norm")


def _settings(operands: Operands, options: Options, own: int) -> tuple[Any, ...]:
    samples, channels, *space = operands.shape
    return (
        FLOAT_DTYPES.index(operands.x.dtype),
        (samples, math.prod(space), own, channels, options.groups, *operands.table_strides),
        options.silu,
        options.drop_below,
        options.keep_gain,
        options.eps,
    )


def _launch(settings: tuple[Any, ...], *tensors: Tensor | None) -> None:
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    _extension.launch(*settings, addresses, cpu.kernel, torch.get_num_threads())


def forward(
    operands: Operands,
    options: Options,
    y: Tensor,
    total: Tensor | None,
    statistics: Tensor,
    settings: tuple[Any, ...] | None = None,
) -> None:
    settings = settings or _settings(operands, options, operands.x.shape[1])
    _launch(settings, *operands, statistics, total, *[None] * 5, y)


def prepare_forward(operands: Operands, options: Options) -> Callable[..., None]:
    return functools.partial(forward, settings=_settings(operands, options, operands.x.shape[1]))


def backward(operands: Operands, options: Options, statistics: Tensor, grads: Gradients) -> Tensor:
    if operands.skip is not None:
        total = torch.cat([operands.x, operands.skip], 1)
        operands = operands.summed(ready_image(total, total.dtype))
    sums = statistics.new_empty((5, *operands.x.shape[:2]))
    settings = _settings(operands, options, grads.x_grad.shape[1])
    _launch(settings, *operands, statistics, None, sums, *grads)
    return sums
