"""The band ops in plain torch, in each of the ways that an expert might write them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Term = tuple[Any, Tensor]  # a gain and its operand


def _blocks(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).unflatten(-3, (-1, 2))


def _column(value: Any, x: Tensor) -> Any:
    return value.view(-1, *[1] * (x.dim() - 1)).to(x.dtype) if isinstance(value, Tensor) else value


def _noise(like: Tensor, growth: int = 1, std: float = 1.0) -> Tensor:
    """Drawn in memory order: on a CPU, torch vectorises the draw of contiguous tensors only."""
    batch, channels, height, width = like.shape
    planar, pixels = like.is_contiguous(), (height * growth, width * growth)
    shape = (batch, channels, *pixels) if planar else (batch, *pixels, channels)
    z = (
        like.new_empty(shape).normal_(0, std)
        if std != 1
        else torch.randn(shape, dtype=like.dtype, device=like.device)
    )
    return z if planar else z.permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Plain:
    """Has the ops' signatures. Every way pools once per operand and broadcasts once in all."""

    pooling: str  # "avg_pool", "slices", "reshape" or "flips"
    in_place: bool

    def __str__(self) -> str:
        return self.pooling + (", in place" if self.in_place else "")

    def subspace_update(self, x: Tensor, gain: Any, noise_gain: Any = None) -> Tensor:
        return self._band_sum([(gain, x)], noise_gain)

    def reverse_step(
        self, x: Tensor, model_out: Tensor, x_gain: Any, out_gain: Any, noise_gain: Any = None
    ) -> Tensor:
        return self._band_sum([(x_gain, x), (out_gain, model_out)], noise_gain)

    def solver_step(
        self, x: Tensor, model_out: Tensor, estimate: Any, x_gain: Any, signal_gain: Any,
        noise_gain: Any, *, clip: float,
    ) -> tuple[Tensor, None]:  # fmt: skip
        signal = self._band_sum([(estimate[0], x), (estimate[1], model_out)])
        signal = signal.clamp_(-clip, clip) if self.in_place else signal.clamp(-clip, clip)
        return self._band_sum([(x_gain, x), (signal_gain, signal)], noise_gain), None

    def q_sample(
        self, x0: Tensor, levels: int, signal_gain: Any, noise_gain: Any
    ) -> tuple[Tensor, Tensor]:
        assert levels == 1
        small = self.downsample(x0)
        z = _noise(small)
        return self._band_sum([(signal_gain, small), (noise_gain, z)]), z

    def downsample(self, x: Tensor) -> Tensor:
        if self.pooling == "avg_pool":
            return F.avg_pool2d(x, 2, divisor_override=2)
        return self._block_sum(x).mul_(0.5) if self.in_place else self._block_sum(x) * 0.5

    def upsample(self, x: Tensor, gain: float, noise_std: float) -> Tensor:
        z = _noise(x, 2, noise_std)
        return self._add_to_blocks(z, self._weighted([(-0.25, self._block_sum(z)), (gain / 2, x)]))

    def _band_sum(self, terms: list[Term], noise_gain: Any = None) -> Tensor:
        if noise_gain is not None:
            terms = [*terms, (noise_gain, _noise(terms[0][1]))]
        if self.pooling == "flips":  # no reduction, so a compiler makes one kernel of it
            mixed = _blocks(self._weighted([((b - a) / 4, x) for (a, b), x in terms]))
            rows = mixed + mixed.flip(-3)
            sums = (rows + rows.flip(-1)).flatten(-2).flatten(-3, -2)
            return self._weighted([(a, x) for (a, _), x in terms]) + sums
        shared = self._weighted([((b - a) / 4, self._block_sum(x)) for (a, b), x in terms])
        return self._add_to_blocks(self._weighted([(a, x) for (a, _), x in terms]), shared)

    def _weighted(self, terms: Sequence[Term]) -> Tensor:
        (weight, x), *others = terms
        total: Tensor = x * _column(weight, x)
        for weight, x in others:
            if isinstance(weight, Tensor):
                add = total.addcmul_ if self.in_place else total.addcmul
                total = add(x, _column(weight, x))
            else:
                total = total.add_(x, alpha=weight) if self.in_place else total.add(x, alpha=weight)
        return total

    def _block_sum(self, x: Tensor) -> Tensor:
        if self.pooling == "avg_pool":
            return F.avg_pool2d(x, 2, divisor_override=1)
        if self.pooling == "reshape":
            return _blocks(x).sum((-3, -1))
        rows = x[..., 0::2, :] + x[..., 1::2, :]
        return rows[..., 0::2] + rows[..., 1::2]

    def _add_to_blocks(self, x: Tensor, values: Tensor) -> Tensor:
        if self.in_place:
            _blocks(x).add_(values[..., None, :, None])
            return x
        if self.pooling == "reshape":
            return (_blocks(x) + values[..., None, :, None]).flatten(-2).flatten(-3, -2)
        return x + F.interpolate(values, scale_factor=2.0)


WAYS = [
    Plain(pooling, in_place)
    for pooling in ("avg_pool", "slices", "reshape")
    for in_place in (True, False)
]
