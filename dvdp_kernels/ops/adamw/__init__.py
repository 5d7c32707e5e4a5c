"""AdamW and the moving average in one pass over flat buffers.

A gradient comes in consecutive parts, each in a dtype of its own. Each back end is a module that
has `row_norms(gradient)` for one part, and `update(state, gradients, step)`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime import backends
from .operands import ROW, State, Step

__all__ = ["ROW", "State", "Step", "norm", "update"]

_GRADIENT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def norm(gradients: Sequence[Tensor]) -> Tensor:
    device = gradients[0].device
    _check(gradients, _GRADIENT_DTYPES, device)
    row_norms = backends.module_for(__name__, device.type).row_norms
    return torch.cat([row_norms(gradient) for gradient in gradients]).norm()  # type: ignore[no-any-return]


def update(state: State, gradients: Sequence[Tensor], step: Step) -> None:
    """Changes `state` in place, and may overwrite `gradients`."""
    device = step.skipped.device
    _check(gradients, _GRADIENT_DTYPES, device)
    _check(state, (torch.float32,), device)
    backends.module_for(__name__, device.type).update(state, gradients, step)


def _check(buffers: Sequence[Tensor], dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    for buffer in buffers:
        whole_rows = buffer.dim() == 1 and buffer.is_contiguous() and len(buffer) % ROW == 0
        if not whole_rows or buffer.dtype not in dtypes or buffer.device != device:
            raise ValueError(
                f"adamw: {buffer.dtype} {tuple(buffer.shape)} on {buffer.device} is not a dense "
                f"buffer of {dtypes} on {device}, in rows of {ROW}"
            )
