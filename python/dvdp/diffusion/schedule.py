"""The forward process as float64 tables: how much signal and noise each band holds at each time."""

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

Table = NDArray[np.floating]

TIMESTEPS = 1000
BETAS = 1e-4, 0.02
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


def times_of(timesteps: torch.Tensor | Sequence[int] | int) -> torch.Tensor:
    """Our times for another library's timesteps, which count from 0, as the network's do."""
    return torch.as_tensor(timesteps) + 1


class Schedule:
    """The gains of `x_t = signal·Dᵏx₀ + noise·ε`, and the `norm` that scales `x_t` to `u`.

    `signal`, `noise` and `norm` are indexed `[stage, t, band]`, the bands being detail and coarse.
    Stage `k` holds `bounds[k] < t <= bounds[k + 1]`, and its gains also hold at its lower end.
    """

    def __init__(
        self,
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

        alpha_bar = np.cumprod(1 - np.linspace(*BETAS, TIMESTEPS))
        sigma = np.sqrt(1 / np.append(1.0, alpha_bar) - 1)
        if noise_adaptation:
            for point in points:
                sigma[point:] = 2 * sigma[point:] - sigma[point]

        times = np.arange(TIMESTEPS + 1)
        self.signal: Table = np.ones((self.stages, TIMESTEPS + 1, 2))
        for stage, (low, high) in enumerate(pairwise(self.bounds[:-1])):
            progress = np.clip((times - low) / (high - low), 0, 1)
            self.signal[stage, :, DETAIL] = ATTENUATIONS[attenuation](progress, lambda_min)

        # The variance added at each time is attenuated from then on, as the signal is.
        added = np.diff(sigma**2, prepend=0)[:, None]
        self.noise: Table = self.signal * np.sqrt(np.cumsum(added / self.signal**2, axis=1))
        # D doubles a flat image's pixels, so images in [-1, 1] lie within ±2ᵏ in stage k.
        self.peak: Table = 2.0 ** np.arange(self.stages)
        self.norm: Table = np.hypot(self.peak[:, None, None] * self.signal, self.noise)
        self.stage_at: NDArray[np.intp] = np.searchsorted(points, times)
