"""The C++ back end of `group_norm`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import cpu
from ...runtime.dtypes import FLOAT_DTYPES
from .operands import Gradients, Operands, Options, ready_image


def _settings(operands: Operands, options: Options, own: int) -> tuple[Any, ...]:
    samples, channels, *space = operands.shape
    sizes = (samples, math.prod(space), own, channels, options.groups, *operands.table_strides)
    numbers = (options.silu, options.drop_below, options.keep_gain, options.eps)
    return FLOAT_DTYPES.index(operands.x.dtype), sizes, *numbers


def _launch(settings: tuple[Any, ...], *tensors: Tensor | None) -> None:
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    launch = cpu.extension().group_norm.launch
    launch(*settings, addresses, cpu.instruction_set(), torch.get_num_threads())


def _forward(settings: tuple[Any, ...], operands: Operands, _: Options, *results: Any) -> None:
    y, total, statistics = results
    _launch(settings, *operands, statistics, total, *[None] * 5, y)


def prepare_forward(operands: Operands, options: Options) -> Callable[..., None]:
    return functools.partial(_forward, _settings(operands, options, operands.x.shape[1]))


def forward(operands: Operands, options: Options, *results: Tensor | None) -> None:
    _forward(_settings(operands, options, operands.x.shape[1]), operands, options, *results)


def backward(operands: Operands, options: Options, statistics: Tensor, grads: Gradients) -> Tensor:
    if operands.skip is not None:
        total = torch.cat([operands.x, operands.skip], 1)
        operands = operands.summed(ready_image(total, total.dtype))
    sums = statistics.new_empty((5, *operands.x.shape[:2]))
    settings = _settings(operands, options, grads.x_grad.shape[1])
    _launch(settings, *operands, statistics, None, sums, *grads)
    return sums
