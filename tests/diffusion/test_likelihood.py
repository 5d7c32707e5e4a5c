import math

import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch.distributions import MultivariateNormal, kl_divergence

import dvdp
from gaussian import SIDE, down_matrix, exact_denoiser, image_covariance, marginal, wavy_model

SIZE = SIDE**2
BITS = SIZE * math.log(2)
COVARIANCE = image_covariance()
DATA = MultivariateNormal(torch.zeros(SIZE, dtype=torch.float64), COVARIANCE)


def gaussian_images(count):
    torch.manual_seed(0)
    return DATA.sample((count,)).view(count, 1, SIDE, SIDE)


@pytest.mark.parametrize(
    "settings",
    [
        {"turning_points": ()},
        {"turning_points": (300, 600), "prediction": "v"},
        {"turning_points": (40, 150), "lambda_min": 0.5},
    ],
    ids=str,
)
def test_it_lies_just_above_the_exact_likelihood_of_gaussian_images(settings):
    process, images = dvdp.Process(**settings), gaussian_images(256)
    bound = dvdp.variational_bound(process, exact_denoiser(process, COVARIANCE), images, steps=1000)
    gaps = bound.total + DATA.log_prob(images.flatten(1)) / BITS
    error = gaps.std() / 16
    # What is left is the price of a fixed variance, and of the detail that is thrown away.
    discarded = bound.turning_points.sum(1).mean()
    assert -3 * error < gaps.mean() < 0.04 + discarded
    assert error < 0.015


@pytest.mark.parametrize("variance", ["forward", "posterior"])
@pytest.mark.parametrize("prediction", ["eps", "v"])
def test_each_term_is_a_dense_divergence_from_the_sampler(variance, prediction):
    process = dvdp.Process((4, 9), prediction, lambda_min=0.3)
    image, seen = gaussian_images(1), {}
    x = image.flatten()

    def model(u, timesteps):
        seen[int(timesteps) + 1] = u
        return wavy_model(u, timesteps)

    def forward(stage, t):
        a, b = marginal(process, stage, t)
        return MultivariateNormal(a @ x, b @ b)

    bound = dvdp.variational_bound(process, model, image, steps=1000, variance=variance)
    stages, discarded = torch.zeros(2, dtype=torch.float64), []
    for move in process.plan("ddpm", variance=variance, clip=False)[-11:-1]:
        stage, t, side = move.stage, move.t, SIDE >> move.stage
        basis = torch.eye(side**2, dtype=torch.float64).view(-1, 1, side, side)
        if isinstance(move, dvdp.diffusion.solvers.Transition):
            coarse, small = forward(stage + 1, t), down_matrix(side)
            up = move.gain * small.T
            detail = move.noise_std**2 * (basis.flatten(1) - small.T @ small)
            grown = MultivariateNormal(
                up @ coarse.mean, up @ coarse.covariance_matrix @ up.T + detail
            )
            discarded.insert(0, kl_divergence(forward(stage, t), grown))
            continue
        # Gaussian conditioning of the state before on the state after, given the image.
        before, after, u = forward(stage, t - 1), forward(stage, t), seen[t]
        decay = marginal(process, stage, t)[0] @ marginal(process, stage, t - 1)[0].pinverse()
        gain = before.covariance_matrix @ decay.T @ after.precision_matrix
        spread = before.covariance_matrix - gain @ decay @ before.covariance_matrix
        posterior = MultivariateNormal(before.mean + gain @ (u.flatten() - after.mean), spread)
        output = wavy_model(u, torch.tensor([t - 1]))
        mean = move.apply(u, output, noise=torch.zeros_like(u))[0].flatten()
        root = move.apply(0 * basis, 0 * basis, noise=basis)[0].flatten(1)
        stages[stage] += kl_divergence(posterior, MultivariateNormal(mean, root @ root))

    start = MultivariateNormal(torch.zeros(4).double(), torch.eye(4).double())
    last = process.plan("ddpm", clip=False)[-1]
    mean = last.apply(seen[1], wavy_model(seen[1], torch.tensor([0])))[0]
    for found, nats in (
        (bound.stages[0, :2], stages),
        (bound.turning_points[0], torch.stack(discarded)),
        (bound.prior[0], kl_divergence(forward(2, 1000), start)),
        (bound.decoder[0], -norm.logpdf(image, mean, (1 / 0.9999 - 1) ** 0.5).sum()),
    ):
        np.testing.assert_allclose(found * BITS, nats, rtol=1e-5)


@pytest.mark.parametrize("mean", [-3.0, 0.3, 0.999])
def test_the_probabilities_of_all_bytes_sum_to_one(mean):
    process, alpha = dvdp.Process(()), 0.9999
    images = torch.arange(256, dtype=torch.uint8).view(-1, 1, 1, 1)

    def model(u, t):
        return (u - alpha**0.5 * mean) / (1 - alpha) ** 0.5

    bits = dvdp.variational_bound(process, model, images, steps=1).decoder
    assert bits.isfinite().all()
    assert float((2**-bits).sum()) == pytest.approx(1, abs=1e-3)


def test_few_steps_estimate_the_same_bound():
    process, images = dvdp.Process(prediction="v"), gaussian_images(1).expand(400, -1, -1, -1)
    full = dvdp.variational_bound(process, wavy_model, images[:40], steps=1000).stages
    few = dvdp.variational_bound(process, wavy_model, images, steps=12).stages
    error = (few.var(0) / 400 + full.var(0) / 40).sqrt()
    assert ((few.mean(0) - full.mean(0)).abs() < 3 * error).all()
    assert (error < 0.1 * full.mean(0)).all()


def test_an_image_s_bound_does_not_depend_on_its_batch_and_the_smallest_stage_may_be_odd():
    process, images = dvdp.Process(), torch.rand(5, 3, 12, 20) * 2 - 1
    state = torch.get_rng_state()
    whole = dvdp.variational_bound(process, wavy_model, images, steps=8).total
    part = dvdp.variational_bound(process, wavy_model, images[3:], steps=8, first=3).total
    other = dvdp.variational_bound(process, wavy_model, images, steps=8, seed=1).total
    torch.testing.assert_close(part, whole[3:], rtol=1e-5, atol=0)
    assert (other != whole).all()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"steps": 2}, "steps"), ({"variance": "learned"}, "variance"), ({"first": -1}, "first")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dvdp.variational_bound(dvdp.Process(), wavy_model, gaussian_images(1), **options)
