"""The Triton back end of the update."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .operands import State, Step
from .reference import row_norms  # On a GPU, torch's is one pass already.

__all__ = ["row_norms", "update"]

_BLOCK = 1024


@triton.jit
def update_kernel(  # type: ignore[no-untyped-def]
    weights_at, mean_at, square_at, ema_at, gradient_at, scalars, shrink,
    mean_rate: float, square_rate: float, eps: float, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(scalars + 4) == 0:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        gradient = tl.load(gradient_at + at).to(tl.float32) * tl.load(scalars)
        weights, ema = tl.load(weights_at + at), tl.load(ema_at + at)
        mean, square = tl.load(mean_at + at), tl.load(square_at + at)
        mean = (1 - mean_rate) * mean + mean_rate * gradient
        square = (1 - square_rate) * square + square_rate * gradient * gradient
        deviation = tl.sqrt(square) * tl.load(scalars + 2) + eps
        weights = weights * tl.load(shrink) - tl.load(scalars + 1) * mean / deviation
        ema += tl.load(scalars + 3) * (weights - ema)
        tl.store(weights_at + at, weights)
        tl.store(mean_at + at, mean)
        tl.store(square_at + at, square)
        tl.store(ema_at + at, ema)


def update(state: State, gradients: Sequence[Tensor], step: Step) -> None:
    # Triton would compile anew for an integer.
    scalars, constants = step.scalars(), [float(value) for value in step.constants()]
    shrink = scalars.new_empty(()).fill_(step.shrink())
    with torch.cuda.device_of(scalars):
        for stretch, gradient in state.beside(gradients):
            grid = (len(gradient) // _BLOCK,)
            update_kernel[grid](*stretch, gradient, scalars, shrink, *constants, BLOCK=_BLOCK)
