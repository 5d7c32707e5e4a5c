"""Dense float64 matrices for the process, and Gaussian images, whose denoiser is known exactly."""

import math
from functools import cache

import torch

SIDE = 8


@cache
def down_matrix(side, levels=1):
    """Dᵏ on flattened square images."""
    cell = 2**levels
    rows = torch.eye(side // cell, dtype=torch.float64).repeat_interleave(cell, 1) / cell**0.5
    return torch.kron(rows, rows)


def gain_matrix(gain, side):
    coarse = down_matrix(side).T @ down_matrix(side)
    return float(gain[0]) * (torch.eye(side**2) - coarse) + float(gain[1]) * coarse


# One of each family, with parameters that are not the defaults.
SCHEDULES = {
    "scaled_linear": {"noise_schedule": "scaled_linear", "beta_start": 0.0015, "beta_end": 0.0195},
    "zero_snr": {"noise_schedule": "scaled_linear", "zero_terminal_snr": True},
    "cosine": {"noise_schedule": "cosine"},
    "table": {"noise_schedule": (torch.linspace(0.03, 0.3, 1000).double() ** 3).tolist()},
    "flow": {"noise_schedule": "flow", "shift": 2.0},
    "edm": {"noise_schedule": "edm", "sigma_max": 60.0, "sigma_data": 0.6},
}


def deviation(process):
    return process.sigma_data if process.noise_schedule == "edm" else 1


def time_of(process, timestep):
    """The time at which a network is given `timestep`."""
    timestep = float(timestep)
    if process.noise_schedule == "flow":
        share = timestep / 1000
        t = 1000 * share / (share + process.shift * (1 - share))
    elif process.noise_schedule == "edm":
        sigmas = process.sigma_min, math.exp(4 * timestep), process.sigma_max
        low, here, high = (sigma ** (1 / process.rho) for sigma in sigmas)
        t = 1 + 999 * (here - low) / (high - low)
    else:
        t = timestep + 1
    return round(t) if abs(t - round(t)) < 1e-3 else t


def marginal(process, stage, t):
    """The matrices that take x₀ and ε to the normalised state at `t`."""
    side, (signal, noise, *_) = SIDE >> stage, process.schedule.at(stage, t)
    if process.noise_schedule == "flow":
        norm = 2**stage * signal + noise
    else:
        norm = (4**stage * (deviation(process) * signal) ** 2 + noise**2) ** 0.5
    from_image = gain_matrix(signal / norm, side) @ down_matrix(SIDE, stage)
    return from_image, gain_matrix(noise / norm, side)


def target_of(process, stage, t, image, eps):
    """What the network should predict for rows of flattened images and noise."""
    (a, b), down, d = marginal(process, stage, t), down_matrix(SIDE, stage), deviation(process)
    small = image @ down.T / 2**stage
    v = eps @ (a @ down.T) * 2**stage * d - small @ b / d
    return {"eps": eps, "v": v, "x0": small, "flow": eps - small, "edm": -v}[process.prediction]


def image_covariance():
    """Pixels correlate less with distance, so the bands differ in power and are not independent."""
    pixels = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).double()
    return 0.25 * torch.exp(-torch.cdist(pixels, pixels) / 3)


def band_projections():
    """The detail of stage 0, the detail of stage 1, and all that stage 2 keeps."""
    kept = [down_matrix(SIDE, k).T @ down_matrix(SIDE, k) for k in range(3)]
    return kept[0] - kept[1], kept[1] - kept[2], kept[2]


def exact_denoiser(process, covariance, mean=0.0):
    """The posterior mean of the process's target, for images from N(mean, covariance)."""
    mean = torch.full((SIDE**2,), mean, dtype=torch.float64)

    @cache
    def affine(stage, t):
        a, b = marginal(process, stage, t)
        whitened = torch.linalg.inv(a @ covariance @ a.T + b @ b)
        slope = target_of(process, stage, t, whitened @ a @ covariance, whitened @ b)
        return slope, target_of(process, stage, t, mean, 0 * b[0]) - a @ mean @ slope

    def model(u, timesteps):
        stage = (SIDE // u.shape[-1]).bit_length() - 1
        slope, offset = affine(stage, time_of(process, timesteps[0]))
        return offset.addmm(u.flatten(1).double(), slope).view(u.shape).to(u.dtype)

    return model


def wavy_model(u, timesteps):
    """A nonlinear stand-in for a network, which mixes pixels but not samples."""
    phase = timesteps.view(-1, 1, 1, 1).to(u.dtype) / 300
    return 0.8 * u + 0.3 * torch.sin(u.roll(1, -1) + phase)
