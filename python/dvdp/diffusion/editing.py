"""Sampling that starts from images, or is held to what is known of them. See docs/method.md."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import dvdp_kernels as dk
from dvdp.diffusion.schedule import COARSE, DETAIL, Level
from dvdp.diffusion.solvers import Gain, Move, Step, make_step, pair
from dvdp.diffusion.trajectory import Trajectory

INPAINTING_REPEATS = 5
MOST_REPEATS, MOST_LEVELS = 1000, 8
# A network trusts the known pixels no more than their noise allows. So its miss there is corrected
# this many times over, as far as the step stays stable.
_PULL = 6.0
_FAINT = 0.05  # With less of the detail left, its estimate is mostly magnified error.

Results = tuple[Tensor, Tensor | None]


def with_fine_end(noise_schedule: Any, sampling: dict[str, Any]) -> dict[str, Any]:
    """Seams and fine detail are settled at low noise, where only EDM's times crowd already."""
    return {"grid": "uniform" if noise_schedule == "edm" else "quadratic"} | sampling


def checked_repeats(repeats: int) -> int:
    if not (isinstance(repeats, int) and 1 <= repeats <= MOST_REPEATS):
        raise ValueError(f"repeats must be an integer from 1 to {MOST_REPEATS}, got {repeats}")
    return repeats


def _scaled(step: Step, gain: Any, **changes: Any) -> dict[str, Any]:
    """The fields of `step` at first order, with an estimate `gain` times as large."""
    detail, coarse = pair(gain * np.ones(2))
    rest = pair(np.divide(step.first_order_gain, gain))
    return vars(step) | {
        "estimate": tuple(pair(np.multiply(part, gain)) for part in step.estimate),
        "signal_gain": rest,
        "first_order_gain": rest,
        "history_gain": None,
        "keep_signal": False,
        "last_clip": None,
        # Detail is at most 1.5 times the peak, and scaled up it may carry a true signal past it.
        "bound": step.clip and step.clip * max(coarse, 1.5 * detail - 0.5 * coarse),
        **changes,
    }


@dataclass(frozen=True)
class _Replacing(Step):
    """A first-order step, in which `known` takes the place of a part of the estimate."""

    bound: float | None  # the clip
    known: Tensor
    known_gain: Gain

    def _with_estimate(self, u: Tensor, model_out: Tensor, added: Any, noise: Any) -> Any:
        """The kernel adds `added` as it would a history."""
        step = replace(self, history_gain=self.known_gain, clip=self.bound, keep_signal=True)
        return Step.apply(step, u, model_out, added, **noise)


@dataclass(frozen=True)
class _Inpainting(_Replacing):
    """The estimate has the step's gain already, so one launch takes its known part out."""

    share: Tensor  # of each pixel, that is known

    def apply(self, u: Tensor, model_out: Tensor, history: Any = None, **noise: Any) -> Results:
        u, estimate = self._with_estimate(u, model_out, self.known, noise)
        return torch.addcmul(u, self.share, estimate, value=-1), None


@dataclass(frozen=True)
class _InpaintingWithinBlocks(_Replacing):
    """Where the mask cuts blocks whose detail has faded, the gain must come after it."""

    share: Tensor

    def apply(self, u: Tensor, model_out: Tensor, history: Any = None, **noise: Any) -> Results:
        u, estimate = self._with_estimate(u, model_out, None, noise)
        miss = torch.addcmul(self.known, self.share, estimate, value=-1)
        return dk.reverse_step(u, miss, (1.0, 1.0), self.known_gain), None


@dataclass(frozen=True)
class _Upscaling(_Replacing):
    levels: int  # between this stage and the small image

    def apply(self, u: Tensor, model_out: Tensor, history: Any = None, **noise: Any) -> Results:
        u, estimate = self._with_estimate(u, model_out, self.known, noise)
        means = _blocks(dk.downsample(estimate, self.levels), 1)
        return _pixels(_blocks(u, 2**self.levels).sub(means, alpha=2**-self.levels)), None


@dataclass(frozen=True)
class _Doubling(Step):
    """Where the small image is just the coarse band, a step of any order takes it as a gain."""

    known: Tensor
    known_gain: float

    def apply(self, u: Tensor, model_out: Tensor, history: Any = None, **noise: Any) -> Results:
        u, history = super().apply(u, model_out, history, **noise)
        return dk.reverse_step(u, self.known, (1.0, 1.0), (0.0, self.known_gain)), history


def _blocks(x: Tensor, side: int) -> Tensor:
    """`(..., rows, side, columns, side)`."""
    return x.unflatten(-1, (-1, side)).unflatten(-3, (-1, side))


def _pixels(blocks: Tensor) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)


def _enlarged(x: Tensor, side: int) -> Tensor:
    return x.repeat_interleave(side, -1).repeat_interleave(side, -2)


def _held(
    path: Trajectory, moves: Sequence[Move], repeats: int, hold: Callable[[Step, Level], Step]
) -> Iterator[Move]:
    """`moves`, with each step made `repeats` times, as `hold` changes it."""
    schedule, prediction = path.process.schedule, path.process.prediction
    for move in moves:
        if not isinstance(move, Step):
            yield move
            continue
        now, then = (schedule.at(move.stage, t) for t in (move.t, move.s))
        # A repeat is a DDIM step and the forward process back, which together are one step.
        if repeats > 1 and move.s and not now.pure_noise.all():
            kept = then.noise / then.signal * now.signal / now.noise
            repeat = replace(
                make_step(schedule, prediction, move.t, move.t, clip=path.clip),
                x_gain=pair(kept),
                signal_gain=pair((1 - kept) / now.norm),
                first_order_gain=pair((1 - kept) / now.norm),
                noise_gain=pair(now.b * np.sqrt(1 - kept**2)),
            )
            yield from [hold(repeat, now)] * (repeats - 1)
        yield hold(move, now)


def painted_pixels(mask: Any, shape: Sequence[int]) -> Tensor:
    """A mask as booleans with the images' axes, each of their size or of 1."""
    mask, shape = torch.as_tensor(mask), tuple(shape)
    if mask.dim() == 3 and len(shape) > 3:  # One for each image, which broadcasting would miss.
        mask = mask.view(len(mask), *(1,) * (len(shape) - 3), *mask.shape[1:])
    sides = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or any(own not in (1, other) for own, other in sides):
        raise ValueError(f"a mask of shape {tuple(mask.shape)} does not fit images of {shape}")
    if not ((mask >= 0) & (mask <= 1)).all():
        raise ValueError("a mask's values must lie between 0 (keep) and 1 (paint)")
    mask = (mask >= 0.5)[(None,) * (len(shape) - mask.dim())]
    return mask.expand(*mask.shape[:-2], *shape[-2:])


def edit(path: Trajectory, images: Tensor, strength: float, mask: Any, repeats: int) -> Tensor:
    if not 0 <= strength <= 1:
        raise ValueError(f"strength must be between 0 and 1, got {strength}")
    process, images = path.process, path.placed(images)
    painted = None if mask is None else painted_pixels(mask, images.shape).to(path.device)
    start = round(strength * path.plan[0].t)
    if not start:
        return images.clone()
    stage, moves = process.stage_of(start), path.moves_from(start)
    u = path.noise(stage)
    if strength < 1:  # At 1, not even a trace of what is painted over may remain.
        t = torch.full((len(images),), start, device=path.device)
        u = process._diffuse(images, t, stage, u, None)[0]
    if painted is None:
        return path.run(u, moves)

    stages = []
    for k in range(stage + 1):
        share = _blocks((~painted).to(images), 2**k).mean((-3, -1))
        within = _blocks(share, 2) if k < process.stages - 1 else _blocks(share, 1)
        cuts = bool((within != within[..., :1, :, :1]).any())
        stages.append((dk.downsample(images.masked_fill(painted, 0), k), share, cuts))

    def hold(step: Step, now: Level) -> Step:
        known, share, cuts = stages[step.stage]
        gain, then = now.signal * step.first_order_gain, process.schedule.at(step.stage, step.s)
        pull = (then.signal / then.norm / gain).clip(max=_PULL)
        if not cuts:
            fields = _scaled(step, pull * step.first_order_gain)
            return _Inpainting(**fields, known=known, known_gain=pair(pull * gain), share=share)
        seen = now.signal >= _FAINT
        fields = _scaled(
            step, np.where(seen, 1 / now.signal, 1), known_gain=pair(pull.min() * gain * seen)
        )
        return _InpaintingWithinBlocks(**fields, known=known, share=share)

    result = path.run(u, [*_held(path, moves, repeats, hold)])
    return (result.clamp(-1, 1) if path.clip else result).where(painted, images)


def upscale(path: Trajectory, images: Tensor, levels: int, repeats: int) -> Tensor:
    process, images = path.process, path.placed(images)
    if levels < process.stages:
        # The turning point at which the small size is left: up to there, the images say it all.
        start = process.schedule.bounds[levels]
        level = process.schedule.at(levels, start)
        u = images * float(level.a[COARSE]) + path.noise(levels) * float(level.b[COARSE])
        moves = [move for move in path.plan if move.stage < levels]
    else:
        u, moves = path.noise(process.stages - 1), list(path.plan)
    stages = range(min(levels, process.stages))
    known = [2**k * _enlarged(images, 2 ** (levels - k)) for k in stages]

    def hold(step: Step, now: Level) -> Step:
        gain, between = pair(now.signal * step.first_order_gain), levels - step.stage
        if between > 1:
            fields = _scaled(step, step.first_order_gain, known=known[step.stage], known_gain=gain)
            return _Upscaling(**fields, levels=between)
        fields = vars(step) | {"last_clip": None}
        for name in ("signal_gain", "history_gain", "first_order_gain"):
            fields[name] = fields[name] and (fields[name][DETAIL], 0.0)
        return _Doubling(**fields, known=known[step.stage], known_gain=gain[COARSE])

    blocks = _blocks(path.run(u, [*_held(path, moves, repeats, hold)]), 2**levels)
    means, detail = _blocks(images, 1), blocks - blocks.mean((-3, -1), keepdim=True)
    if path.clip:  # A clamp would move a block's mean, so its detail shrinks until it fits.
        room = (1 - means * detail.sign()).clamp(min=0) / detail.abs()
        detail = detail * room.amin((-3, -1), keepdim=True).clamp(max=1)
        return _pixels(means + detail).clamp(-1, 1)
    return _pixels(means + detail)
