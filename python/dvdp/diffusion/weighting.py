"""Which noise levels training attends to: the weights of the loss, and the times that it draws."""

from itertools import pairwise

import numpy as np
import torch

from dvdp.diffusion.noise_schedules import TIMESTEPS, Table
from dvdp.diffusion.predictions import image_gains
from dvdp.diffusion.schedule import Level, Schedule

LOSS_WEIGHTS = ("uniform", "min_snr", "sigmoid")
# The usual mean and deviation of each: Stable Diffusion 3's, and EDM's.
TIME_DISTRIBUTIONS = {"uniform": (0.0, 1.0), "logit_normal": (0.0, 1.0), "lognormal": (-1.2, 1.2)}


def loss_weights(name: str, prediction: str, level: Level, gamma: float, bias: float) -> Table:
    """Of the target's squared error. Each rule weights the image's error, whatever is predicted."""
    if not 0 < gamma < np.inf:
        raise ValueError(f"snr_gamma must be positive, got {gamma}")
    if not abs(bias) <= 30:
        raise ValueError(f"sigmoid_bias must be within ±30, got {bias}")
    if name == "uniform":
        return np.ones_like(level.b)
    snr = (level.a / level.b) ** 2
    of_image = np.minimum(snr, gamma) if name == "min_snr" else snr / (1 + snr * np.exp(-bias))
    return of_image * image_gains(prediction, level)[1] ** 2  # type: ignore[no-any-return]


def time_odds(name: str, schedule: Schedule, mean: float | None, std: float | None) -> Table:
    """For t from 1, the odds that a time drawn in its stage is t or less."""
    mean = TIME_DISTRIBUTIONS[name][0] if mean is None else mean
    std = TIME_DISTRIBUTIONS[name][1] if std is None else std
    if not (abs(mean) <= 30 and 0 < std <= 30):
        raise ValueError(f"time_mean must be within ±30, time_std in (0, 30]; got {mean}, {std}")
    times = np.arange(TIMESTEPS + 1)
    if name == "uniform":
        shares = np.ones(TIMESTEPS)
    else:
        with np.errstate(divide="ignore"):
            ratios = schedule.base.sigma(times) if name == "lognormal" else times / times[::-1]
            scores = torch.from_numpy((np.log(ratios) - mean) / std)
        # Far out in a tail, the floor makes a stage uniform.
        shares = torch.special.ndtr(scores).diff().numpy().clip(min=1e-15)
    sums = [shares[low:high].cumsum() for low, high in pairwise(schedule.bounds)]
    return np.concatenate([part / part[-1] for part in sums])
