"""DDIM run backwards, from images to the full-size noise that gives them. See docs/method.md."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

import dvdp_kernels as dk
from dvdp.diffusion.schedule import Schedule
from dvdp.diffusion.solvers import Move, Step, Transition, pair
from dvdp.diffusion.trajectory import Trajectory

# More than any band of an image has, so that no correction overshoots.
_VARIANCE = 1e4


@dataclass(frozen=True)
class _Correction(Step):
    """Improves a guess of where a step began. The history is where that step must end."""

    opens: bool  # That end is the state itself, which is also the first guess.

    def apply(
        self, u: Tensor, model_out: Tensor, history: Any = None, **noise: Any
    ) -> tuple[Tensor, Tensor | None]:
        guess = super().apply(u, model_out, history, **noise)[0]
        if not self.keep_signal:
            return guess, None
        return guess, u.clone() if self.opens else history


@dataclass(frozen=True)
class _Shrinking(Transition):
    """Undoes a transition, into `stage`, and puts the noise that it would need in `details`."""

    details: list[Tensor]

    def apply(self, u: Tensor, *, noise: Tensor | None = None, key: Tensor | None = None) -> Tensor:
        self.details.append(dk.subspace_update(u, (1 / self.noise_std, 0.0)))
        return dk.downsample(u) / self.gain


def _corrections(schedule: Schedule, step: Step, repeats: int) -> list[Step]:
    """Newton's method for `step(u) = end`, with the slope that Gaussian images would give."""
    level = schedule.at(step.stage, step.t)
    trusted = 1 / (1 + level.b**2 / (_VARIANCE * level.a**2))
    rate = 1 / (step.x_gain + trusted * level.norm * step.signal_gain)
    gain, kept = pair(-rate * step.signal_gain), 1 - rate * step.x_gain
    base = replace(
        step, s=step.t, signal_gain=gain, first_order_gain=gain, keep_signal=True, last_clip=None
    )
    first = _Correction(**vars(replace(base, x_gain=pair(kept + rate))), opens=True)
    later = replace(first, x_gain=pair(kept), history_gain=pair(rate), opens=False)
    *others, last = first, *[later] * (repeats - 1)
    return [*others, replace(last, keep_signal=False)]


def invert(path: Trajectory, images: Tensor, repeats: int) -> Tensor:
    details: list[Tensor] = []
    moves: list[Move] = []
    for move in reversed(path.plan):
        if isinstance(move, Step):
            moves += _corrections(path.process.schedule, move, repeats)
        else:
            moves.append(_Shrinking(move.stage + 1, move.t, move.gain, move.noise_std, details))
    noise = path.run(path.placed(images), moves)
    for detail in reversed(details):
        noise = dk.upsample(noise) + detail
    return noise
