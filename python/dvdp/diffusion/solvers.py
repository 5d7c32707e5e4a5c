"""The five samplers as plain data: a trajectory is a list of moves, each with its gains.

The gains act on the normalised state `u`, and are computed once, in float64. Every loop (ours, a
diffusers pipeline's, guided-diffusion's) only walks such a list.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

import dvdp_kernels as dk
from dvdp.diffusion.schedule import (
    COARSE,
    DETAIL,
    TIMESTEPS,
    Schedule,
    Table,
    as_integers,
    check_choice,
)

Gain = tuple[float, float]

SAMPLERS = ("ddpm", "ddim", "ddim*", "dpm++", "dpm++sde")
DEFAULT_SAMPLER = "dpm++sde"
DEFAULT_STEPS = 50
GRID_POWERS = {"uniform": 1, "quadratic": 2}
VARIANCES = ("posterior", "forward")


def pad_to_blocks(x: Tensor, block: int = 2) -> Tensor:
    """Zeros below and to the right, up to whole blocks: the ops know no others."""
    below, right = -x.shape[-2] % block, -x.shape[-1] % block
    return pad(x, (0, right, 0, below)) if below or right else x


@dataclass(frozen=True)
class Step:
    """A reverse step from time `t` to `s` inside `stage`. The network is given `t - 1`.

    The fields are the arguments of `dvdp_kernels.solver_step`.
    """

    stage: int
    t: int
    s: int
    estimate: tuple[Gain, Gain]
    x_gain: Gain
    signal_gain: Gain
    noise_gain: Gain | None
    history_gain: Gain | None
    clip: float | None
    keep_signal: bool
    first_order_gain: Gain  # the `signal_gain` to use without a history

    def apply(
        self,
        u: Tensor,
        model_out: Tensor,
        history: Tensor | None = None,
        *,
        noise: Tensor | None = None,
        key: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the next state, and the `history` to give to the next step.

        A second-order step without `history`, as when a loop starts part way, is first order.
        """
        signal_gain, history_gain = self.signal_gain, self.history_gain
        if history is None or history_gain is None:
            signal_gain, history, history_gain = self.first_order_gain, None, None
        height, width = u.shape[-2:]
        # The smallest stage may have odd sides. Its bands have equal gains, so padding is inert.
        odd = (height % 2 or width % 2) and self.estimate[1][DETAIL] == self.estimate[1][COARSE]
        if odd:
            u, model_out = pad_to_blocks(u), pad_to_blocks(model_out)
            history, noise = (x if x is None else pad_to_blocks(x) for x in (history, noise))
        u, signal = dk.solver_step(
            u,
            model_out,
            self.estimate,
            self.x_gain,
            signal_gain,
            self.noise_gain,
            clip=self.clip,
            history=history,
            history_gain=history_gain,
            keep_signal=self.keep_signal,
            noise=noise,
            key=key,
        )
        if odd:
            u = u[..., :height, :width].contiguous()
            signal = None if signal is None else signal[..., :height, :width]
        if self.s == 0 and self.clip is not None:
            # The last step undoes the attenuation, which can carry detail past the clip.
            u = u.clamp(-self.clip, self.clip)
        return u, signal


@dataclass(frozen=True)
class Transition:
    """The growth, at the turning point `t`, from `stage + 1` into `stage`. No network call."""

    stage: int
    t: int
    gain: float
    noise_std: float

    def apply(self, u: Tensor, *, noise: Tensor | None = None, key: Tensor | None = None) -> Tensor:
        return dk.upsample(u, self.gain, self.noise_std, noise=noise, key=key)


Move = Step | Transition


def time_grid(schedule: Schedule, steps: int | Sequence[int], grid: str) -> tuple[int, ...]:
    """The falling times that a sampler visits: one per network call, and then 0."""
    check_choice("grid", grid, GRID_POWERS)
    if not isinstance(steps, int | np.integer):
        return _checked_times(schedule, as_integers("steps, unless one integer,", steps))
    if not schedule.stages <= steps <= TIMESTEPS:
        raise ValueError(
            f"steps must be between {schedule.stages} (one for each stage) and {TIMESTEPS}, "
            f"got {steps}"
        )
    power = GRID_POWERS[grid]
    warped = np.array(schedule.bounds) ** (1 / power)
    widths, room = np.diff(warped), np.diff(schedule.bounds)
    counts = np.ones(schedule.stages, dtype=int)
    for _ in range(steps - schedule.stages):
        counts[np.argmax((counts < room) * widths / (counts + 0.5))] += 1

    times = [0]
    for stage, count in enumerate(counts):
        for position in np.linspace(warped[stage], warped[stage + 1], count + 1)[1:]:
            # Near 0 a quadratic grid is finer than the integers.
            times.append(max(math.floor(position**power + 0.5), times[-1] + 1))
    return tuple(reversed(times))


def _checked_times(schedule: Schedule, times: tuple[int, ...]) -> tuple[int, ...]:
    times = (*times, 0)
    if not 0 < times[0] <= TIMESTEPS or any(t <= s for t, s in pairwise(times)):
        raise ValueError(f"the times of the steps must fall, and lie between 1 and {TIMESTEPS}")
    points = schedule.bounds[1:-1]
    if not set(points) <= set(times[1:]):
        raise ValueError(f"the times must start above, and hold, each turning point of {points}")
    return times


def _eta_by_time(schedule: Schedule, sampler: str, eta: float) -> Callable[[int], float]:
    if not 0 <= eta <= 1:
        raise ValueError(f"eta must be between 0 and 1, got {eta}")
    if eta and sampler != "ddim":
        raise ValueError(f"eta belongs to the sampler ddim; {sampler} sets its own noise")
    if sampler != "ddim*":
        return lambda t: 1.0 if sampler in ("ddpm", "dpm++sde") else eta
    bounds = schedule.bounds
    windows = [
        (point - (point - below) // 4, point + math.ceil((above - point) / 2))
        for below, point, above in zip(bounds, bounds[1:], bounds[2:], strict=False)
    ]
    return lambda t: float(any(low <= t <= high for low, high in windows))


def _pair(gain: Table) -> Gain:
    return float(gain[DETAIL]), float(gain[COARSE])


def _step(
    schedule: Schedule,
    prediction: str,
    t: int,
    s: int,
    *,
    previous: int | None,
    eta: float,
    variance: str,
    clip: bool,
    keep_signal: bool,
) -> Step:
    """DDIM(η), made second order by the estimate from the time `previous`, if there is one.

    At first order DPM-Solver++ is DDIM(0) and its SDE form is DDIM(1), so this covers them all.
    """
    stage = int(schedule.stage_at[t])
    signal, noise, norm = schedule.signal[stage], schedule.noise[stage], schedule.norm[stage]
    peak = float(schedule.peak[stage])

    if prediction == "eps":
        estimate = norm[t], -noise[t]
    else:
        alpha = peak * signal[t] / norm[t]
        estimate = alpha**2 * norm[t], -alpha * noise[t]

    q = noise[s] / signal[s] * signal[t] / noise[t]
    fresh = noise[s] * eta * np.sqrt(1 - q**2) / norm[s]
    kept = noise[s] * np.sqrt(1 - eta**2 + (eta * q) ** 2) / noise[t]
    x0_gain = (signal[s] - kept * signal[t]) / norm[s]
    if variance == "forward":
        fresh = noise[t] * np.sqrt(1 - q**2) / norm[t]

    slope, history_gain = 0.0, None
    if previous is not None:
        q_previous = noise[t] / signal[t] * signal[previous] / noise[previous]
        slope = np.log(q) / (2 * np.log(q_previous))
        history_gain = _pair(-slope * x0_gain / signal[previous])

    return Step(
        stage=stage,
        t=t,
        s=s,
        estimate=(_pair(estimate[0]), _pair(estimate[1])),
        x_gain=_pair(kept * norm[t] / norm[s]),
        signal_gain=_pair((1 + slope) * x0_gain / signal[t]),
        noise_gain=_pair(fresh) if eta and s else None,
        history_gain=history_gain,
        clip=peak if clip else None,
        keep_signal=keep_signal,
        first_order_gain=_pair(x0_gain / signal[t]),
    )


def _transition(schedule: Schedule, stage: int) -> Transition:
    t = schedule.bounds[stage + 1]
    norm = schedule.norm[stage, t]
    return Transition(
        stage=stage,
        t=t,
        gain=float(schedule.norm[stage + 1, t, COARSE] / norm[COARSE]),
        noise_std=float(schedule.noise[stage, t, DETAIL] / norm[DETAIL]),
    )


@lru_cache(maxsize=32)
def plan(
    schedule: Schedule,
    prediction: str,
    sampler: str,
    times: tuple[int, ...],
    eta: float,
    variance: str,
    clip: bool,
) -> tuple[Move, ...]:
    """The moves that take the state through `times`, a result of `time_grid`."""
    check_choice("sampler", sampler, SAMPLERS)
    check_choice("variance", variance, VARIANCES)
    if variance == "forward" and sampler != "ddpm":
        raise ValueError(f"variance='forward' belongs to the sampler ddpm, not {sampler}")
    eta_at = _eta_by_time(schedule, sampler, eta)
    multistep = sampler.startswith("dpm++")

    moves: list[Move] = []
    previous = None
    for index, (t, s) in enumerate(pairwise(times)):
        # The step that opens a stage and the step to 0 are first order, so they need no history.
        keep_signal = multistep and s not in schedule.bounds and times[index + 2] > 0
        step = _step(
            schedule,
            prediction,
            t,
            s,
            previous=previous,
            eta=eta_at(t),
            variance=variance,
            clip=clip,
            keep_signal=keep_signal,
        )
        moves.append(step)
        previous = t if keep_signal else None
        if s in schedule.bounds[1:]:
            moves.append(_transition(schedule, step.stage - 1))
    return tuple(moves)
