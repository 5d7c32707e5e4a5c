"""The C++ back end of the update, on the instruction set of the other ops."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime import backends, cpu
from ...runtime.dtypes import FLOAT_DTYPES
from .operands import ROW, State, Step

_extension = backends.load_extension("_adamw")


def _describe(gradient: Tensor) -> tuple[int, int, int]:
    return FLOAT_DTYPES.index(gradient.dtype), gradient.data_ptr(), len(gradient) // ROW


def row_norms(gradient: Tensor) -> Tensor:
    norms = gradient.new_empty(len(gradient) // ROW, dtype=torch.float32)
    _extension.row_norms(
        *_describe(gradient), norms.data_ptr(), cpu.kernel, torch.get_num_threads()
    )
    return norms


def update(state: State, gradients: Sequence[Tensor], step: Step) -> None:
    scalars = step.scalars()
    for stretch, gradient in state.beside(gradients):
        _extension.update(
            *_describe(gradient),
            [buffer.data_ptr() for buffer in stretch],
            scalars.data_ptr(),
            step.constants(),
            cpu.kernel,
            torch.get_num_threads(),
        )
