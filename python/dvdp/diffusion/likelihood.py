"""The variational bound on the negative log-likelihood of images. See docs/evaluation.md."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

import dvdp_kernels as dk
from dvdp.diffusion.conditioning import at_stage
from dvdp.diffusion.denoiser import Model, evaluating, predict, reduction_of
from dvdp.diffusion.predictions import image_gains, is_blind
from dvdp.diffusion.process import Process
from dvdp.diffusion.schedule import COARSE, DETAIL, TIMESTEPS, Level, Schedule, Table, check_choice
from dvdp.diffusion.solvers import VARIANCES, time_grid

_HALF_BIN = 1 / 255


@dataclass(frozen=True)
class Bound:
    """The terms of each image's bound, in bits per dimension, as float64 on the CPU."""

    prior: Tensor  # (N,)
    stages: Tensor  # (N, K + 1): the reverse steps of each stage
    turning_points: Tensor  # (N, K): the detail that is thrown away at each
    decoder: Tensor  # (N,): the last step

    @property
    def total(self) -> Tensor:
        return self.prior + self.stages.sum(1) + self.turning_points.sum(1) + self.decoder


def _energy(x: Tensor) -> Tensor:
    return x.flatten(1).double().square().sum(1)


def band_energies(images: Tensor, levels: int) -> Tensor:
    """(N, levels + 1): the squared norm of each level's detail, and then of all that is left."""
    energies = []
    for _ in range(levels):
        energies.append(_energy(dk.subspace_update(images, (1.0, 0.0))))
        images = dk.downsample(images)
    return torch.stack([*energies, _energy(images)], 1)


def discarded_nats(schedule: Schedule, energies: Table) -> Table:
    """What each turning point throws away, from the energies of the bands, in the last axis."""
    ends = np.arange(schedule.stages - 1), list(schedule.bounds[1:-1]), DETAIL
    gains = schedule.signal[ends] / schedule.noise[ends]
    return gains**2 * energies[..., : schedule.stages - 1] / 2


@torch.no_grad()
def variational_bound(
    process: Process,
    model: Model,
    images: Tensor,
    *,
    steps: int = 100,
    variance: str = "forward",
    seed: int = 0,
    first: int = 0,
    **conditioning: Any,
) -> Bound:
    """An unbiased estimate of the bound of the 1000-step "ddpm" sampler, without clipping.

    For uint8 images it bounds their probability, and for floats their density. Each image is
    denoised at about `steps` random times, which depend only on `seed` and `first + i`.
    """
    check_choice("variance", variance, VARIANCES)
    discrete = isinstance(images, Tensor) and images.dtype == torch.uint8
    images = images / 127.5 - 1 if discrete else images
    process._check_images(images, reduction_of(model))
    process.check_network(model)
    images = images.to(torch.promote_types(images.dtype, torch.float32))
    schedule, last, size = process.schedule, process.stages - 1, images[0].numel()
    # The terms change fastest near t = 0, where a quadratic grid is finest.
    edges = sorted({*map(round, time_grid(schedule, steps, "quadratic")), 1} - {0})
    keys = [dk.noise_key(seed, step=number, first=first) for number in range(len(edges))]
    entropies = ([seed % 2**64, first + i] for i in range(len(images)))
    draws = np.stack([np.random.default_rng(entropy).random(len(edges)) for entropy in entropies])
    weights, constants = _step_terms(schedule, variance)
    energies = band_energies(images, last).cpu().numpy()

    def error_at(times: np.ndarray, stage: int, number: int) -> Tensor:
        t = torch.from_numpy(times).to(images.device)
        u, target = process.diffuse(images, t, stage=stage, key=keys[number])
        given = at_stage(conditioning, u.shape, stage)
        return target - predict(model, u, process.network_time(t), given)

    def to_image(level: Level) -> Table:
        """Turns an error of the target into one of Dᵏx₀."""
        return -level.peak * image_gains(process.prediction, level)[1]  # type: ignore[no-any-return]

    stages = np.zeros((len(images), process.stages))
    with evaluating(model):
        for number, (low, high) in enumerate(pairwise(edges), 1):
            stage = process.stage_of(high)
            t = low + 1 + (draws[:, number] * (high - low)).astype(np.int64)
            # The last stage treats its bands alike, and may have odd sides.
            errors = band_energies(error_at(t, stage, number), int(stage < last)).cpu().numpy()
            level, bands = schedule.at(stage, t), errors.shape[1]
            errors = errors * to_image(level)[:, :bands] ** 2
            errors = np.where(is_blind(process.prediction, level)[:, :1], energies[:, -1:], errors)
            stages[:, stage] += (high - low) * (weights[stage, t, :bands] * errors).sum(1)
        miss = error_at(np.ones(len(images), np.int64), 0, 0)
    for stage, (low, high) in enumerate(pairwise(schedule.bounds)):
        shares = np.array([0.75, 0.25]) * size / 4**stage
        stages[:, stage] += constants[stage, max(low, 1) + 1 : high + 1].sum(0) @ shares

    detail, coarse = map(float, to_image(schedule.at(0, 1)))
    miss = dk.subspace_update(miss, (detail, coarse)) if last else miss * coarse
    decoder = _decoder_nats(images, miss, float(schedule.noise[0, 1, COARSE]), discrete)

    norm, noise = (table[last, TIMESTEPS, COARSE] for table in (schedule.norm, schedule.noise))
    prior = energies[:, last] / norm**2 / 2 + size / 4**last * _mismatch((noise / norm) ** 2)
    nats = prior, stages, discarded_nats(schedule, energies), decoder.cpu().numpy()
    return Bound(*(torch.from_numpy(term / (size * math.log(2))) for term in nats))


def _mismatch(ratio: Any) -> Any:
    """KL divergence of two normals with one mean, the first having `ratio` times the variance."""
    return (ratio - 1 - np.log(ratio)) / 2


def _step_terms(schedule: Schedule, variance: str) -> tuple[Table, Table]:
    """`[stage, t, band]`: a step's KL is the first × Dᵏx₀'s squared error, plus the second each."""
    snr = (schedule.signal[:, 1:] / schedule.noise[:, 1:]) ** 2
    spread = (schedule.noise[:, 1:] / schedule.norm[:, 1:]) ** 2
    ratio = spread[:, :-1] / spread[:, 1:] if variance == "forward" else np.ones_like(snr[:, 1:])
    weights = ratio * (snr[:, :-1] - snr[:, 1:]) / 2
    from_two = (0, 0), (2, 0), (0, 0)
    return np.pad(weights, from_two), np.pad(_mismatch(ratio), from_two)


def _decoder_nats(images: Tensor, miss: Tensor, std: float, discrete: bool) -> Tensor:
    """−ln p(images) under a normal whose mean is `images + miss`."""
    if not discrete:
        return _energy(miss) / (2 * std**2) + images[0].numel() * math.log(math.tau * std**2) / 2
    miss = miss.double()
    low = ((-miss - _HALF_BIN) / std).masked_fill(images < -1 + _HALF_BIN, -math.inf)
    high = ((-miss + _HALF_BIN) / std).masked_fill(images > 1 - _HALF_BIN, math.inf)
    # Mirrored into the lower tail, where the logarithm of Φ stays exact however far out.
    low, high = torch.minimum(low, -high), torch.minimum(high, -low)
    below, up_to = torch.special.log_ndtr(low), torch.special.log_ndtr(high)
    return -(up_to + torch.log(-torch.expm1(below - up_to))).flatten(1).sum(1)  # type: ignore[no-any-return]
