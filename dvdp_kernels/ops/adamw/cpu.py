"""The C++ back end of the update."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime import cpu
from ...runtime.dtypes import FLOAT_DTYPES
from .operands import ROW, State, Step


def _launch(constants: Sequence[float], gradient: Tensor, *others: Tensor | None) -> None:
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (gradient, *others)]
    call = (FLOAT_DTYPES.index(gradient.dtype), len(gradient) // ROW, addresses, constants)
    cpu.extension().adamw.launch(*call, cpu.instruction_set(), torch.get_num_threads())


def row_norms(gradient: Tensor) -> Tensor:
    norms = gradient.new_empty(len(gradient) // ROW, dtype=torch.float32)
    _launch([0.0] * 4, gradient, norms, *[None] * 5)
    return norms


def update(state: State, gradients: Sequence[Tensor], step: Step) -> None:
    scalars, constants = step.scalars(), (float(step.shrink()), *step.constants())
    for stretch, gradient in state.beside(gradients):
        _launch(constants, gradient, None, scalars, *stretch)
