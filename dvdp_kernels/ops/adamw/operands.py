"""The operands of the update, and the form in which kernels take them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Buffers hold whole rows. Row by row, the norm is accurate and the same on any number of threads.
ROW = 4096
EPS = 1e-8


class State(NamedTuple):
    weights: Tensor
    mean: Tensor
    square: Tensor
    ema: Tensor

    def beside(self, gradients: Sequence[Tensor]) -> Iterator[tuple["State", Tensor]]:
        """Each of the gradient's consecutive parts, with its stretch of the state."""
        sizes = [len(gradient) for gradient in gradients]
        stretches = zip(*(buffer.split(sizes) for buffer in self), strict=True)
        return zip(map(State._make, stretches), gradients, strict=True)


class Step(NamedTuple):
    """The tensors have shape (), and are on the state's device."""

    lr: float | Tensor  # a graph needs a tensor, of float64
    betas: tuple[float, float]
    weight_decay: float
    earlier_updates: Tensor
    divisor: Tensor | None  # of the gradient
    ema_rate: Tensor
    skipped: Tensor  # if true, nothing changes

    def shrink(self) -> float | Tensor:
        """What weight decay leaves of a weight."""
        return 1 - self.lr * self.weight_decay

    def constants(self) -> tuple[float, float, float]:
        """The rates of the two moments, and ε."""
        return 1 - self.betas[0], 1 - self.betas[1], EPS

    def scalars(self) -> Tensor:
        """The gradient's gain, the step's size, the deviation's gain, `ema_rate` and `skipped`."""
        count = self.earlier_updates.double() + 1  # 1 − βⁿ would cancel in float32
        first, second = (1 - beta**count for beta in self.betas)
        gain = torch.ones_like(count) if self.divisor is None else self.divisor.reciprocal()
        values = (gain, self.lr / first, second.rsqrt(), self.ema_rate, self.skipped)
        return torch.stack([value.float() for value in values])
