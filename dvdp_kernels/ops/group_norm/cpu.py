"""The C++ back end of `group_norm`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, get_num_threads

from ...runtime import cpu
from ...runtime.dtypes import FLOAT_DTYPES
from ...runtime.torch_private import allocator
from .operands import (
    Backward,
    Forward,
    Gradients,
    Operands,
    Options,
    Wanted,
    is_planar,
    ready_image,
    sample_stride,
)


def _launcher(operands: Operands, options: Options, own: int, gradients: Wanted) -> Any:
    samples, channels, *space = operands.shape
    sizes = (samples, math.prod(space), own, channels, options.groups)
    forms = [
        (0, 0, 0) if t is None else (FLOAT_DTYPES.index(t.dtype), t.shape[-1], sample_stride(t))
        for t in (*operands.tables, *gradients)
    ]
    kind = FLOAT_DTYPES.index(operands.x.dtype), is_planar(operands.x), bool(options.silu)
    numbers = options.drop_below, options.keep_gain, options.eps
    return cpu.extension().group_norm.Plan(*kind, sizes, *numbers, forms).launch


def prepare_forward(operands: Operands, options: Options) -> Forward:
    launch = _launcher(operands, options, operands.x.shape[1], (None,) * 5)

    def run(operands: Operands, *results: Tensor | None) -> None:
        launch(operands, results, cpu.instruction_set(), get_num_threads())

    return run


def prepare_backward(operands: Operands, options: Options, own: int) -> Backward:
    shape = (5, *operands.shape[:2])
    launch = _launcher(
        operands, options, own, (torch.empty(shape[1:], dtype=torch.float32, device="meta"),) * 5
    )

    def run(operands: Operands, statistics: Tensor, grads: Gradients) -> Tensor:
        if (skip := operands.skip) is not None:
            total = torch.cat([operands.x, skip], 1)
            operands = operands.summed(ready_image(total, total.dtype, is_planar(operands.x)))
        sums = statistics.new_empty(shape)
        others = (grads.y, None, statistics, *grads[:4], *sums.unbind())
        launch(operands, others, cpu.instruction_set(), get_num_threads())
        return sums

    return run


def prepare_whole_backward(
    operands: Operands, options: Options, own: int, wanted: Wanted
) -> Callable[[Operands, Tensor, Gradients], Wanted]:
    launch = _launcher(operands, options, own, wanted)
    makers = [None if like is None else allocator(like, operands.x.device) for like in wanted]

    def run(operands: Operands, statistics: Tensor, grads: Gradients) -> Wanted:
        tables = [make and make() for make in makers]
        others = (grads.y, None, statistics, *grads[:4], *tables)
        launch(operands, others, cpu.instruction_set(), get_num_threads())
        return tables

    return run
