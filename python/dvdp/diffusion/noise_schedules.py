"""The families of noise schedules: the noise at each time, and what their networks are given.

Each gives `sigma`, the ratio of noise to signal at times from 0 to 1000; `norm`, by which its
networks' input is divided; and `timestep`, their own clock, which `time_of` undoes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Table = NDArray[np.floating]

TIMESTEPS = 1000
BETA_RANGES = {"linear": (1e-4, 0.02), "scaled_linear": (0.00085, 0.012)}
NOISE_SCHEDULES = (*BETA_RANGES, "cosine", "flow", "edm")
# Stands for an infinite sigma. It leaves nothing of the signal in a float64 sum, and keeps every
# ratio of two gains finite.
PURE_NOISE = 1e30


@dataclass(frozen=True)
class Betas:
    """Variance preserving, as in DDPM, at whole times only."""

    betas: tuple[float, ...]
    zero_terminal_snr: bool
    continuous: ClassVar = False
    deviation: ClassVar = 1.0

    def __post_init__(self) -> None:
        if len(self.betas) != TIMESTEPS:
            raise ValueError(f"noise_schedule needs {TIMESTEPS} betas, got {len(self.betas)}")
        # A last beta of 1 is how a table ends in pure noise.
        if not (all(0 < beta < 1 for beta in self.betas[:-1]) and 0 < self.betas[-1] <= 1):
            raise ValueError("the betas of a noise schedule must lie between 0 and 1")
        if not (np.diff(self.sigma(np.arange(TIMESTEPS + 1))) > 0).all():
            raise ValueError("these betas are too large or too small: the noise stops growing")

    def sigma(self, t: Any) -> Any:
        alpha_bar = np.cumprod(1 - np.array(self.betas))
        if self.zero_terminal_snr:
            alpha = np.sqrt(alpha_bar)
            alpha_bar = ((alpha - alpha[-1]) * alpha[0] / (alpha[0] - alpha[-1])) ** 2
        return np.sqrt(1 / np.append(1.0, alpha_bar).clip(min=PURE_NOISE**-2) - 1)[t]

    def norm(self, signal: Table, noise: Table) -> Table:
        return np.hypot(signal, noise)

    def timestep(self, t: Any) -> Any:
        return t - 1

    def time_of(self, timestep: Tensor) -> Tensor:
        return timestep + 1


@dataclass(frozen=True)
class Flow:
    """Rectified flow: a straight line from the image to the noise."""

    shift: float
    continuous: ClassVar = True
    deviation: ClassVar = 1.0

    def __post_init__(self) -> None:
        if not 1e-3 <= self.shift <= 1e3:
            raise ValueError(f"shift must be between 0.001 and 1000, got {self.shift}")

    def sigma(self, t: Any) -> Any:
        return self.shift * t / (TIMESTEPS - t).clip(min=self.shift * TIMESTEPS / PURE_NOISE)

    def norm(self, signal: Table, noise: Table) -> Table:
        return signal + noise

    def timestep(self, t: Any) -> Any:
        return self.shift * t / (1 + (self.shift - 1) * t / TIMESTEPS)

    def time_of(self, timestep: Tensor) -> Tensor:
        return Flow(1 / self.shift).timestep(timestep)


@dataclass(frozen=True)
class EDM:
    """Karras et al.'s noise levels, from `least` at time 1 to `most`, and their preconditioning."""

    least: float
    most: float
    deviation: float
    rho: float
    continuous: ClassVar = True

    def __post_init__(self) -> None:
        if not 1e-6 <= self.least < self.most <= 1e6:
            raise ValueError(
                "sigma_min and sigma_max must increase and lie between 1e-6 and 1e6, "
                f"got {self.least} and {self.most}"
            )
        for name, value in (("sigma_data", self.deviation), ("rho", self.rho)):
            if not 0.05 <= value <= 100:
                raise ValueError(f"{name} must be between 0.05 and 100, got {value}")

    @property
    def _ramp(self) -> tuple[float, float]:
        start, end = self.least ** (1 / self.rho), self.most ** (1 / self.rho)
        return start, (end - start) / (TIMESTEPS - 1)

    def sigma(self, t: Any) -> Any:
        start, slope = self._ramp
        return (start + slope * (t - 1).clip(min=0)) ** self.rho * t.clip(max=1)

    def norm(self, signal: Table, noise: Table) -> Table:
        return np.hypot(self.deviation * signal, noise)

    def timestep(self, t: Any) -> Any:
        return (torch.log if isinstance(t, Tensor) else np.log)(self.sigma(t)) / 4

    def time_of(self, timestep: Tensor) -> Tensor:
        (start, slope), sigma = self._ramp, (4 * timestep).exp()
        above = (sigma ** (1 / self.rho) - start).clip(min=0) / slope
        return above + (sigma / self.least).clip(max=1)  # type: ignore[no-any-return]


NoiseSchedule = Betas | Flow | EDM


def as_betas(table: Any) -> tuple[float, ...]:
    try:
        return tuple(map(float, table))
    except (TypeError, ValueError):
        names = ", ".join(NOISE_SCHEDULES)
        raise TypeError(f"noise_schedule must be one of {names}, or a table of betas") from None


def betas_of(name: str, start: float | None = None, end: float | None = None) -> Sequence[float]:
    if name == "cosine":
        progress = (np.arange(TIMESTEPS + 1) / TIMESTEPS + 0.008) / 1.008
        alpha_bar = np.cos(progress * math.pi / 2) ** 2
        return (1 - alpha_bar[1:] / alpha_bar[:-1]).clip(max=0.999).tolist()  # type: ignore[no-any-return]
    start = BETA_RANGES[name][0] if start is None else start
    end = BETA_RANGES[name][1] if end is None else end
    if not (0 < start < 1 and 0 < end < 1):
        raise ValueError(f"beta_start and beta_end must lie between 0 and 1, got {start}, {end}")
    power = 2 if name == "scaled_linear" else 1
    return (np.linspace(start ** (1 / power), end ** (1 / power), TIMESTEPS) ** power).tolist()  # type: ignore[no-any-return]
