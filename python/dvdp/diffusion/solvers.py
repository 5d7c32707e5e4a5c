"""The five samplers as plain data: a trajectory is a list of moves, each with its gains.

The gains act on the normalised state `u`, and are computed once, in float64. Every loop (ours, a
diffusers pipeline's, guided-diffusion's) only walks such a list.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

import dvdp_kernels as dk
from dvdp.diffusion.predictions import image_gains, is_blind
from dvdp.diffusion.schedule import (
    COARSE,
    DETAIL,
    TIMESTEPS,
    Schedule,
    Table,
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
    """A reverse step from time `t` to `s` inside `stage`. The network is given `timestep`.

    The gains are the arguments of `dvdp_kernels.solver_step`.
    """

    stage: int
    t: float
    s: float
    timestep: float  # an int, where the network's are
    estimate: tuple[Gain, Gain]
    x_gain: Gain
    signal_gain: Gain
    noise_gain: Gain | None
    history_gain: Gain | None
    clip: float | None
    keep_signal: bool
    first_order_gain: Gain  # the `signal_gain` to use without a history
    # The last step undoes the attenuation, which can carry detail past the clip.
    last_clip: float | None
    smallest: (
        bool  # This stage may have odd sides. Its bands have equal gains, so padding is inert.
    )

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
        odd = self.smallest and (height % 2 or width % 2)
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
        if self.last_clip is not None:
            u = u.clamp(-self.last_clip, self.last_clip)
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


def time_grid(schedule: Schedule, steps: int | Sequence[float], grid: str) -> tuple[float, ...]:
    """The falling times that a sampler visits: one per network call, and then 0."""
    check_choice("grid", grid, GRID_POWERS)
    if not isinstance(steps, int | np.integer):
        return _checked_times(schedule, steps)
    if not schedule.stages <= steps <= TIMESTEPS:
        raise ValueError(
            f"steps must be between {schedule.stages} (one for each stage) and {TIMESTEPS}, "
            f"got {steps}"
        )
    power, continuous = GRID_POWERS[grid], schedule.base.continuous
    warped = np.array(schedule.bounds) ** (1 / power)
    widths, room = np.diff(warped), np.diff(schedule.bounds)
    counts = np.ones(schedule.stages, dtype=int)
    for _ in range(steps - schedule.stages):
        counts[np.argmax((counts < room) * widths / (counts + 0.5))] += 1

    times: list[float] = [0]
    for stage, count in enumerate(counts):
        for position in np.linspace(warped[stage], warped[stage + 1], count + 1)[1:-1]:
            t = float(position**power) if continuous else math.floor(position**power + 0.5)
            # Near 0 a quadratic grid is finer than the times that training draws.
            times.append(max(t, times[-1] + 1))
        times.append(schedule.bounds[stage + 1])
    return tuple(reversed(times))


def _checked_times(schedule: Schedule, steps: Sequence[float]) -> tuple[float, ...]:
    number = float if schedule.base.continuous else operator.index
    try:
        times = (*map(number, steps), 0)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        kind = "numbers" if schedule.base.continuous else "integers"
        raise TypeError(
            f"steps must be an integer or a sequence of {kind}, got {steps!r}"
        ) from None
    if not 0 < times[0] <= TIMESTEPS or not all(t > s for t, s in pairwise(times)):
        raise ValueError(f"the times of the steps must fall, and lie between 1 and {TIMESTEPS}")
    points = schedule.bounds[1:-1]
    if not set(points) <= set(times[1:]):
        raise ValueError(f"the times must start above, and hold, each turning point of {points}")
    return times


def _eta_by_time(schedule: Schedule, sampler: str, eta: float) -> Callable[[float], float]:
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


def pair(gain: Table) -> Gain:
    return float(gain[DETAIL]), float(gain[COARSE])


def make_step(
    schedule: Schedule,
    prediction: str,
    t: float,
    s: float,
    *,
    previous: float | None = None,
    eta: float = 0.0,
    variance: str = "posterior",
    clip: bool = False,
    keep_signal: bool = False,
) -> Step:
    """DDIM(η), made second order by the estimate from the time `previous`, if there is one.

    At first order DPM-Solver++ is DDIM(0) and its SDE form is DDIM(1), so this covers them all.
    """
    stage = int(schedule.stage_at[math.ceil(t)])
    now, then, peak = schedule.at(stage, t), schedule.at(stage, s), float(schedule.peak[stage])
    to_signal = peak * now.signal * ~is_blind(prediction, now)
    from_u, from_output = image_gains(prediction, now)

    q = then.noise / then.signal * now.signal / now.noise
    lost = np.sqrt((1 - q**2).clip(min=0))
    fresh = now.b * lost if variance == "forward" else then.b * eta * lost
    kept = then.noise * np.sqrt(1 - eta**2 + (eta * q) ** 2) / now.noise
    x0_gain = (then.signal - kept * now.signal) / then.norm

    slope, history_gain = 0.0, None
    if previous is not None:
        before = schedule.at(stage, previous)
        q_previous = now.noise / now.signal * before.signal / before.noise
        slope = np.log(q) / (2 * np.log(q_previous))
        history_gain = pair(-slope * x0_gain / before.signal)

    time = np.array(t, dtype=float if schedule.base.continuous else int)
    return Step(
        stage=stage,
        t=t,
        s=s,
        timestep=schedule.base.timestep(time).item(),
        estimate=(pair(to_signal * from_u), pair(to_signal * from_output)),
        x_gain=pair(kept * now.norm / then.norm),
        signal_gain=pair((1 + slope) * x0_gain / now.signal),
        noise_gain=pair(fresh) if eta and s else None,
        history_gain=history_gain,
        clip=peak if clip else None,
        keep_signal=keep_signal,
        first_order_gain=pair(x0_gain / now.signal),
        last_clip=peak if clip and not s else None,
        smallest=stage == schedule.stages - 1,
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
    times: tuple[float, ...],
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
        # So is the step after one from pure noise, which is infinitely long in log SNR.
        keep_signal = keep_signal and not (t == TIMESTEPS and schedule.ends_in_pure_noise)
        step = make_step(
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
