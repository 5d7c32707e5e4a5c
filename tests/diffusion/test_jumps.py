"""Each method's jump must land on the Gaussian that the method prescribes for its next stage."""

from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import dvdp_kernels as dk

jumps = SimpleNamespace(**run_path(Path(__file__).parents[2] / "python/examples/jumps.py"))

COUNT, PIXEL = 200_000, 0.7
IDENTITY, BLOCK_MEAN = torch.eye(4), torch.full((4, 4), 0.25)


def pixels(mean, std):
    generator = torch.Generator().manual_seed(0)
    return mean + std * torch.randn(COUNT, 1, 1, 1, generator=generator)


def assert_gaussian(blocks, mean, covariance):
    """To within five standard errors."""
    variance, blocks = covariance[0, 0].item(), blocks.flatten(1)
    error = 5 * (variance / COUNT) ** 0.5
    assert_close(blocks.mean(0), torch.full((4,), mean), rtol=0, atol=error)
    assert_close(blocks.T.cov(), covariance, rtol=0, atol=error * (2 * variance) ** 0.5)


@pytest.mark.parametrize(("sigma", "alpha", "rms"), [(0.5, 1.0, 0.075), (0.3, 0.8, 0.5)])
def test_subspace_diffusion(sigma, alpha, rms):
    """The subspace is kept, and its complement gets the variance of data plus noise."""
    grown = jumps.subspace_jump(pixels(PIXEL, 0), sigma, alpha, rms, dk.noise_key(0))
    assert_gaussian(grown, PIXEL / 2, (alpha**2 * rms**2 + sigma**2) * (IDENTITY - BLOCK_MEAN))
    assert_close(dk.downsample(grown), pixels(PIXEL, 0))


@pytest.mark.parametrize("start", [0.2, 0.5])
def test_pyramidal_flow(start):
    # Its renoising rule is (1 + s)/2·Up(x) + √3(1 − s)/2·n, where n has -1/3 off the diagonal.
    correlated = IDENTITY - (1 - IDENTITY) / 3
    grown = jumps.pyramidal_flow_jump(pixels(PIXEL, 0), start, dk.noise_key(0))
    assert_gaussian(grown, (1 + start) / 2 * PIXEL, 3 * (1 - start) ** 2 / 4 * correlated)

    end = 2 * start / (1 + start)
    grown = jumps.pyramidal_flow_jump(pixels(end * PIXEL, 1 - end), start, dk.noise_key(0))
    assert_gaussian(grown, start * PIXEL, (1 - start) ** 2 * IDENTITY)


@pytest.mark.parametrize(("end", "start"), [(1 / 4, 1 / 7), (1 / 2, 1 / 3), (3 / 4, 3 / 5)])
def test_pixelflow(end, start):
    """The jumps of a four-stage model. A stage starts at start·Up(image) plus white noise."""
    grown = jumps.pixelflow_jump(pixels(end * PIXEL, 1 - end), end, dk.noise_key(0))
    assert_gaussian(grown, start * PIXEL, (1 - start) ** 2 * IDENTITY)
