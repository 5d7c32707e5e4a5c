"""The C++ back end of `group_norm`, on the instruction set of the other ops."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..backends import cpu, native
from ..checks import FLOAT_DTYPES
from .operands import Gradients, Operands, Options

_extension = native.load_extension("_group_norm", "install the package with pip")


def _launcher(operands: Operands, options: Options, own: int) -> Callable[..., None]:
    samples, channels, *space = operands.shape
    launch = functools.partial(
        _extension.launch,
        FLOAT_DTYPES.index(operands.x.dtype),
        (samples, math.prod(space), own, channels, options.groups, *operands.table_strides),
        options.silu,
        options.drop_below,
        options.keep_gain,
        options.eps,
    )

    def run(*tensors: Tensor | None) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        launch(addresses, cpu.kernel, torch.get_num_threads())

    return run


def prepare_forward(operands: Operands, options: Options) -> Callable[..., None]:
    launch = _launcher(operands, options, operands.x.shape[1])
    return lambda operands, _, y, total, statistics: launch(
        *operands, statistics, total, None, None, None, None, None, y
    )


def forward(operands: Operands, options: Options, *results: Tensor | None) -> None:
    prepare_forward(operands, options)(operands, options, *results)


def backward(operands: Operands, options: Options, statistics: Tensor, grads: Gradients) -> Tensor:
    sums = statistics.new_empty((5, *operands.x.shape[:2]))
    _launcher(operands, options, grads.x_grad.shape[1])(*operands, statistics, None, sums, *grads)
    return sums
