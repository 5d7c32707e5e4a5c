"""A sampler's moves, as a loop written for diffusers' schedulers expects them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler
from torch import Tensor

import dvdp_kernels as dk
from dvdp.diffusion.process import Process
from dvdp.diffusion.schedule import COARSE, TIMESTEPS, Table
from dvdp.diffusion.solvers import Gain, Step, Transition, make_step, pair

VARIANCE_TYPES = {"fixed_small": "posterior", "fixed_large": "forward"}


def _follows_diffusers(process: Process, config: Any) -> bool:
    return config.like_diffusers and not process.turning_points and config.grid == "uniform"  # type: ignore[no-any-return]


def stock_times(process: Process, config: Any, count: int) -> list[float] | None:
    """The times at which diffusers' scheduler of the same kind calls the network, if they apply."""
    spaced = _follows_diffusers(process, config) or config.timestep_spacing != "trailing"
    if not (spaced and 0 < count <= TIMESTEPS):
        return None
    if process.schedule.base.continuous:
        # Its flow starts from a last timestep that is shifted already, and shifts it again.
        last = process.schedule.base.timestep(1.0) if process.noise_schedule == "flow" else 1
        return np.linspace(TIMESTEPS, last, count).tolist()  # type: ignore[no-any-return]
    if count == TIMESTEPS:
        return None
    kind = DPMSolverMultistepScheduler if config.sampler.startswith("dpm++") else DDPMScheduler
    stock = kind(timestep_spacing=config.timestep_spacing, steps_offset=config.steps_offset)
    stock.set_timesteps(count)
    # At some counts, rounding gives its trailing grid a further timestep of -1.
    return [timestep + 1 for timestep in stock.timesteps.tolist() if timestep >= 0]


def sample_scale(process: Process, stage: int, t: Any) -> Table:
    """How many times larger than the network's input a loop's sample is: only in EDM's it is."""
    norm = process.schedule.at(stage, t).norm[..., COARSE]
    return norm if process.noise_schedule == "edm" else np.ones_like(norm)


def _times(gain: Gain | None, factor: Any) -> Any:
    return None if gain is None else pair(np.multiply(gain, factor))


class Plan:
    """The steps by their timesteps, and the transitions by their times. Steps keep their signal."""

    def __init__(
        self,
        process: Process,
        config: Any,
        times: int | Sequence[float] | None,
        count: int | None,
        eta: float = 0.0,
        use_clipped_model_output: bool = False,
    ) -> None:
        self._process, eta, clip = process, eta or config.eta, config.clip_sample
        # A DDPM config keeps its variance_type when only the sampler is changed.
        variance = VARIANCE_TYPES[config.variance_type] if config.sampler == "ddpm" else "posterior"
        moves = process.plan(
            config.sampler, times, grid=config.grid, eta=eta, variance=variance, clip=clip
        )
        steps = [move for move in moves if isinstance(move, Step)]
        self._is_ddim = config.sampler == "ddim"
        stock_ddim = self._is_ddim and _follows_diffusers(process, config)
        stock_ddim = stock_ddim and not process.schedule.base.continuous
        if stock_ddim and count:
            # DDIMScheduler strides evenly, even where its next timestep is another.
            end = 0 if config.set_alpha_to_one else 1
            ends = [(step.t, max(step.t - TIMESTEPS // count, end)) for step in steps]
            schedule, prediction = process.schedule, process.prediction
            steps = [make_step(schedule, prediction, t, s, eta=eta, clip=clip) for t, s in ends]
        self.reads_output_twice = stock_ddim and clip and not use_clipped_model_output
        if self.reads_output_twice:
            steps = [*map(self._with_unclipped_noise, steps)]
        self.steps = {step.timestep: self._on_samples(step) for step in steps}
        self.first = next(iter(self.steps.values()))
        self.transitions: dict[float, Transition] = {
            move.t: self._transition_on_samples(move)
            for move in moves
            if isinstance(move, Transition)
        }

    def step_at(self, timestep: Tensor | float) -> Step:
        given = timestep.item() if isinstance(timestep, Tensor) else timestep
        if given not in self.steps:  # A float has been through float32.
            nearest = min(self.steps, key=lambda own: abs(own - given))
            if not math.isclose(nearest, given, rel_tol=1e-5, abs_tol=1e-5):
                raise ValueError(f"timestep {given} is not among those of set_timesteps")
            given = nearest
        return self.steps[given]

    def invertible_times(self) -> list[float]:
        """The steps' times, if these are steps that `Process.invert` undoes."""
        steps = list(self.steps.values())
        if any(step.noise_gain for step in steps) or not self._is_ddim:
            raise ValueError("inversion needs a scheduler with sampler='ddim', and no eta")
        if self.reads_output_twice or any(a.s != b.t for a, b in pairwise(steps)):
            raise ValueError("to invert these steps, make the scheduler with like_diffusers=False")
        return [step.t for step in steps]

    def image_of(self, signal: Tensor, step: Step) -> Tensor:
        """A step's estimate of the signal, as an image of that size."""
        if step.smallest:
            return signal / 2**step.stage if step.stage else signal
        level = self._process.schedule.at(step.stage, step.t)
        image = dk.subspace_update(signal, pair(1 / (level.peak * level.signal)))
        return image if step.clip is None else image.clamp(-1, 1)

    def _with_unclipped_noise(self, step: Step) -> Step:
        """DDIMScheduler takes ε from the estimate before the clip. The history is the output."""
        kept = np.divide(step.x_gain, self._process.schedule.at(step.stage, step.t).norm)
        return replace(
            step,
            x_gain=pair(step.x_gain - kept * step.estimate[0]),
            signal_gain=pair(step.signal_gain + kept),
            history_gain=pair(-kept * step.estimate[1]),
        )

    def _on_samples(self, step: Step) -> Step:
        if self._process.noise_schedule != "edm":
            return replace(step, keep_signal=True)
        before, after = (sample_scale(self._process, step.stage, t) for t in (step.t, step.s))
        gains = "signal_gain", "noise_gain", "history_gain", "first_order_gain"
        return replace(
            step,
            keep_signal=True,
            estimate=(_times(step.estimate[0], 1 / before), step.estimate[1]),
            x_gain=_times(step.x_gain, after / before),
            **{name: _times(getattr(step, name), after) for name in gains},
        )

    def _transition_on_samples(self, move: Transition) -> Transition:
        after, before = (float(sample_scale(self._process, move.stage + k, move.t)) for k in (0, 1))
        return replace(move, gain=move.gain * after / before, noise_std=move.noise_std * after)
