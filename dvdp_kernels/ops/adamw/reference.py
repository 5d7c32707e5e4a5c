"""The update by torch's own fused AdamW, which takes float32 gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from .operands import EPS, ROW, State, Step

# A gradient is widened this many values at a time, so that no whole copy of it is made.
_PIECE = 2**22


def row_norms(gradient: Tensor) -> Tensor:
    if gradient.is_cpu and len(gradient) > _PIECE:  # There torch widens before it sums.
        return torch.cat([row_norms(piece) for piece in gradient.split(_PIECE)])
    return torch.linalg.vector_norm(gradient.view(-1, ROW), dim=1, dtype=torch.float32)  # type: ignore[no-any-return]


def update(state: State, gradients: Sequence[Tensor], step: Step) -> None:
    pieces = [piece for gradient in gradients for piece in gradient.split(_PIECE)]
    found_inf, rate = step.skipped.float(), step.ema_rate * ~step.skipped
    # torch's kernel for GPUs reads the learning rate as float32.
    lr = step.lr.float() if isinstance(step.lr, Tensor) and step.lr.is_cuda else step.lr
    for (weights, mean, square, ema), piece in state.beside(pieces):
        count = step.earlier_updates.to(torch.float32, copy=True)  # AdamW raises it by one
        adamw(
            *([weights], [piece.float()], [mean], [square], [], [count]),
            fused=True,
            grad_scale=step.divisor,
            found_inf=found_inf,
            amsgrad=False,
            beta1=step.betas[0],
            beta2=step.betas[1],
            lr=lr,
            weight_decay=step.weight_decay,
            eps=EPS,
            maximize=False,
        )
        ema.lerp_(weights, rate)
