"""The forward process as float64 tables: how much signal and noise each band holds at each time."""

import operator
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dvdp.diffusion.noise_schedules import PURE_NOISE, NoiseSchedule
from dvdp.diffusion.noise_schedules import TIMESTEPS as TIMESTEPS
from dvdp.diffusion.noise_schedules import Table as Table

DETAIL, COARSE = 0, 1

# Each curve falls from 1 to `floor` as `progress` runs from 0 to 1.
ATTENUATIONS: dict[str, Callable[[Table, float], Table]] = {
    "exp": lambda progress, floor: floor**progress,
    "linear": lambda progress, floor: 1 - (1 - floor) * progress,
    "cosine": lambda progress, floor: floor + (1 - floor) * (1 + np.cos(np.pi * progress)) / 2,
}


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def as_integers(name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(operator.index(value) for value in values)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}") from None


class Level(NamedTuple):
    """The gains of `x_t = signal·Dᵏx₀ + noise·ε` and of `u = x_t / norm`, with the bands last.

    So `u = a·m + b·ε`, where `m = Dᵏx₀ / peak` is the image averaged down.
    """

    signal: Table
    noise: Table
    norm: Table
    peak: Any
    deviation: float  # that the network's convention assumes of the data

    @property
    def a(self) -> Table:
        return self.peak * self.signal / self.norm  # type: ignore[no-any-return]

    @property
    def b(self) -> Table:
        return self.noise / self.norm

    @property
    def pure_noise(self) -> Any:
        return self.noise > PURE_NOISE / 2


class Schedule:
    """The gains of `x_t = signal·Dᵏx₀ + noise·ε`, and the `norm` that scales `x_t` to `u`.

    `signal`, `noise` and `norm` are indexed `[stage, t, band]`, the bands being detail and coarse.
    Stage `k` holds `bounds[k] < t <= bounds[k + 1]`, and its gains also hold at its lower end.
    """

    def __init__(
        self,
        base: NoiseSchedule,
        turning_points: Iterable[int],
        attenuation: str,
        lambda_min: float,
        noise_adaptation: bool,
    ) -> None:
        points = as_integers("turning_points", turning_points)
        self.bounds = (0, *points, TIMESTEPS)
        self.stages = len(points) + 1
        if any(low >= high for low, high in pairwise(self.bounds)):
            raise ValueError(
                f"turning_points must increase and lie between 1 and {TIMESTEPS - 1}, got {points}"
            )
        check_choice("attenuation", attenuation, ATTENUATIONS)
        # A step may divide by lambda_min, which must leave something of a float32 state.
        if not 1e-6 <= lambda_min <= 1:
            raise ValueError(f"lambda_min must be between 1e-6 and 1, got {lambda_min}")

        self.base, self._adapted_at = base, points if noise_adaptation else ()
        self._curve, self._floor = ATTENUATIONS[attenuation], lambda_min
        times = np.arange(TIMESTEPS + 1)
        self.signal: Table = np.stack([self._signal(k, times) for k in range(self.stages)])
        # The variance added at each time is attenuated from then on, as the signal is.
        added = np.diff(self._sigma(times) ** 2, prepend=0)[:, None]
        self.noise: Table = self.signal * np.sqrt(np.cumsum(added / self.signal**2, axis=1))
        # D doubles a flat image's pixels, so images in [-1, 1] lie within ±2ᵏ in stage k.
        self.peak: Table = 2.0 ** np.arange(self.stages)
        self.norm: Table = base.norm(self.peak[:, None, None] * self.signal, self.noise)
        self.norm[0, 0] = 1  # The last state is the image itself.
        self.stage_at: NDArray[np.intp] = np.searchsorted(points, times)
        self.ends_in_pure_noise = bool(self.at(-1, TIMESTEPS).pure_noise.all())

    def at(self, stage: Any, t: Any) -> Level:
        """The gains at whole times, or in one stage at the times between, if the base has them."""
        t, peak = np.asarray(t), self.peak[stage, None]
        if t.dtype.kind != "f":
            signal, noise, norm = (gain[stage, t] for gain in (self.signal, self.noise, self.norm))
        else:
            whole, signal = t.astype(int), self._signal(stage, t)
            kept = signal / self.signal[stage, whole] * self.noise[stage, whole]
            added = (self._sigma(t) ** 2 - self._sigma(whole) ** 2).clip(min=0)
            noise = np.sqrt(kept**2 + added[..., None])
            norm = np.where(t[..., None] > 0, self.base.norm(peak * signal, noise), 1)
        return Level(signal, noise, norm, peak, self.base.deviation)

    def time_of(self, timesteps: Any) -> torch.Tensor:
        """The times at which a network is given `timesteps`."""
        timesteps = torch.as_tensor(timesteps)
        if not self.base.continuous:
            return self.base.time_of(timesteps)
        t = self.base.time_of(timesteps.cpu().double())
        # Rounded to float32, a turning point's timestep must not cross into the next stage.
        whole = t.round().clamp(1, TIMESTEPS)
        same = torch.isclose(self.base.timestep(whole), timesteps.cpu().double(), 3e-7, 3e-7)
        return whole.where(same, t)

    def _sigma(self, t: Any) -> Table:
        sigma, points = self.base.sigma(t), np.array(self._adapted_at, dtype=int)
        at_points = self.base.sigma(points)
        for number, point in enumerate(points):
            sigma = np.where(t > point, 2 * sigma - at_points[number], sigma)
            at_points = 2 * at_points - at_points[number]
        return sigma  # type: ignore[no-any-return]

    def _signal(self, stage: int, t: Any) -> Table:
        signal = np.ones((*t.shape, 2))
        if stage < self.stages - 1:
            low, high = self.bounds[stage : stage + 2]
            signal[..., DETAIL] = self._curve(np.clip((t - low) / (high - low), 0, 1), self._floor)
        return signal
