"""Every schedule and prediction, against closed forms, diffusers' tables and Gaussian images."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import dvdp
from dvdp import Process
from dvdp.samplers import Step
from gaussian import (
    SCHEDULES,
    SIDE,
    band_projections,
    exact_denoiser,
    gain_matrix,
    image_covariance,
    marginal,
    target_of,
    wavy_model,
)

PREDICTIONS = ("eps", "v", "x0", "flow", "edm")
each_schedule = pytest.mark.parametrize("name", SCHEDULES)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("points", [(), (450, 700)], ids=str)
@pytest.mark.parametrize("prediction", PREDICTIONS)
@each_schedule
def test_exact_denoiser_returns_the_covariance_in_every_band(name, prediction, points):
    process, covariance = Process(points, prediction, **SCHEDULES[name]), image_covariance()
    # The sampler is linear in its noise, so a basis gives the covariance without a sampling error.
    basis = torch.eye(SIDE**2, dtype=torch.float64).view(-1, 1, SIDE, SIDE)
    model = exact_denoiser(process, covariance)
    options = {"sampler": "dpm++", "steps": 60, "clip": False}
    options["grid"] = "uniform" if name == "edm" else "quadratic"
    images = process.sample(model, basis.shape, noise=basis, **options).flatten(1)
    found = images.T @ images
    for band in band_projections():
        assert_close((band @ found).trace(), (band @ covariance).trace(), rtol=0.03, atol=0)
    assert (found - covariance).abs().max() < 0.01


@pytest.mark.parametrize(
    ("name", "sampler"), [("zero_snr", "ddim*"), ("flow", "dpm++sde"), ("edm", "ddpm")]
)
def test_stochastic_samplers_return_the_mean_and_the_covariance(name, sampler):
    process, covariance = Process((450, 700), **SCHEDULES[name]), image_covariance()
    images = process.sample(
        exact_denoiser(process, covariance, mean=0.3),
        (2000, 1, SIDE, SIDE),
        sampler=sampler,
        steps=60 if sampler == "dpm++sde" else 300,
        grid="uniform" if name == "edm" else "quadratic",
        seed=0,
        clip=False,
    )
    found = images.flatten(1).double().T.cov()
    assert images.mean() == pytest.approx(0.3, abs=0.02)
    for band in band_projections():
        assert_close((band @ found).trace(), (band @ covariance).trace(), rtol=0.08, atol=0)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@each_schedule
def test_training_pairs_follow_the_dense_marginal(name, prediction):
    process, image = Process((450, 700), prediction, **SCHEDULES[name]), randn(2, 1, SIDE, SIDE)
    between = [3.25, 450.5] if name in ("flow", "edm") else []
    for t in [1, 450, 600, 1000, *between]:
        stage = process.stage_of(t)
        eps = randn(2, 1, SIDE >> stage, SIDE >> stage, seed=1)
        u, target = process.diffuse(image, t, noise=eps)
        (a, b), rows = marginal(process, stage, t), (image.flatten(1), eps.flatten(1))
        assert_close(u.flatten(1), rows[0] @ a.T + rows[1] @ b)
        assert_close(target.flatten(1), target_of(process, stage, t, *rows))


def test_a_flow_is_a_straight_line_and_edm_is_preconditioned_as_in_its_paper():
    image, eps = randn(1, 1, 4, 4), randn(1, 1, 4, 4, seed=1)
    flow, share = Process((), noise_schedule="flow", shift=3), 3 * 0.4 / (1 + 2 * 0.4)
    assert_close(flow.diffuse(image, 400, noise=eps), (image.lerp(eps, share), eps - image))
    assert flow.network_time(400).item() == pytest.approx(1000 * share)
    assert_close(flow.diffuse(image, 1000, noise=eps)[0], eps)

    edm = Process((), noise_schedule="edm")
    for t, sigma in (
        (1, 0.002),
        (1000, 80),
        (500.5, ((0.002 ** (1 / 7) + 80 ** (1 / 7)) / 2) ** 7),
    ):
        x, norm = image + sigma * eps, math.hypot(sigma, 0.5)
        target = (image - 0.25 / norm**2 * x) / (sigma * 0.5 / norm)
        assert_close(edm.diffuse(image, t, noise=eps), (x / norm, target))
        assert edm.network_time(t).item() == pytest.approx(math.log(sigma) / 4, rel=1e-5)


@each_schedule
def test_the_network_is_given_one_clock_in_training_and_sampling(name):
    process, seen = Process((450,), **SCHEDULES[name]), []

    def model(u, t):
        seen.append(t)
        return u

    process.sample(model, (1, 1, 4, 4), steps=[1000, 450, 7])
    for t in (1000, 450, 7):
        process.loss(model, torch.zeros(1, 1, 4, 4), t=t)
    assert_close(seen[:3], seen[3:])
    assert seen[0].dtype == (torch.float32 if name in ("flow", "edm") else torch.int64)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(sorted(SCHEDULES)),
    prediction=st.sampled_from(PREDICTIONS),
    points=st.sets(st.integers(1, 999), max_size=3).map(sorted),
    steps=st.integers(4, 1000),
    grid=st.sampled_from(["uniform", "quadratic"]),
    sampler=st.sampled_from(dvdp.SAMPLERS),
)
def test_any_plan_falls_with_finite_gains(name, prediction, points, steps, grid, sampler):
    process = Process(points, prediction, **SCHEDULES[name])
    path = [move for move in process.plan(sampler, steps, grid=grid) if isinstance(move, Step)]
    assert len(path) == steps
    assert all(step.t > step.s for step in path)
    assert set(points) <= {step.s for step in path}
    for s in path:
        gains = *s.estimate, s.x_gain, s.signal_gain, s.noise_gain or (), s.history_gain or ()
        assert all(abs(value) < 1e12 for gain in gains for value in gain)


@pytest.mark.parametrize("name", ["flow", "edm"])
def test_gains_between_the_whole_times_join_the_tables(name):
    schedule = Process((450, 700), **SCHEDULES[name]).schedule
    for stage, t in ((0, 2), (0, 450), (1, 451), (1, 699), (2, 701), (2, 999)):
        whole = schedule.at(stage, t)
        np.testing.assert_allclose(schedule.at(stage, t - 1e-9)[:3], whole[:3], rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "prediction"),
    [("zero_snr", "x0"), ("flow", "eps"), ("edm", "edm")],
)
def test_the_bound_lies_just_above_the_exact_likelihood(name, prediction):
    process, covariance = Process((450, 700), prediction, **SCHEDULES[name]), image_covariance()
    data = MultivariateNormal(torch.zeros(SIDE**2, dtype=torch.float64), covariance)
    images = randn(64, SIDE**2) @ data.scale_tril.T
    model = exact_denoiser(process, covariance)
    bound = dvdp.variational_bound(process, model, images.view(-1, 1, SIDE, SIDE), steps=1000)
    gaps = bound.total + data.log_prob(images) / (SIDE**2 * math.log(2))
    assert -3 * gaps.std() / 8 < gaps.mean() < 0.06


@pytest.mark.parametrize("t", [30, 400, 900])
@pytest.mark.parametrize("prediction", ["eps", "v", "x0"])
@pytest.mark.parametrize("weight", ["min_snr", "sigmoid"])
def test_loss_weights_follow_their_papers_in_each_band(weight, prediction, t):
    option = {"snr_gamma": 3.0} if weight == "min_snr" else {"sigmoid_bias": 1.0}
    process = Process((450,), prediction, loss_weight=weight, **option)
    stage, image = process.stage_of(t), randn(3, 1, SIDE, SIDE)
    snr = (2**stage * process.schedule.signal[stage, t] / process.schedule.noise[stage, t]) ** 2
    of_eps = np.minimum(snr, 3) / snr if weight == "min_snr" else 1 / (1 + np.exp(np.log(snr) - 1))
    weights = of_eps * {"eps": 1, "v": snr / (snr + 1), "x0": snr}[prediction]
    u, target = process.diffuse(image, t, noise=image.flip(0))
    error = (wavy_model(u, torch.tensor([t - 1])) - target).flatten(1)
    expected = (error @ gain_matrix(weights, SIDE >> stage) * error).mean(1)
    found = process.loss(wavy_model, image, t=t, noise=image.flip(0), reduction="none")
    assert_close(found, expected)


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("name", ["logit_normal", "lognormal"])
def test_training_times_follow_their_distribution_within_the_stage(name, stage):
    kind, mean, std = ("flow", 0.5, 1) if name == "logit_normal" else ("edm", -1.2, 1.2)
    given = {"time_mean": mean} if kind == "flow" else {}
    process = Process((450,), noise_schedule=kind, time_distribution=name, **given)
    t, _ = process.draw_times(20_000, stage=stage, generator=torch.Generator().manual_seed(0))
    assert {process.stage_of(int(time)) for time in t.aminmax()} == {stage}

    def cdf(t):
        clock = process.network_time(t).double()
        return stats.norm.cdf((clock / 1000).logit() if kind == "flow" else 4 * clock, mean, std)

    low, high = (0, cdf(450)) if stage == 0 else (cdf(450), 1)
    times, counts = t.unique(return_counts=True)
    assert (
        np.abs(counts.cumsum(0).numpy() / len(t) - (cdf(times) - low) / (high - low)).max() < 0.01
    )


def test_a_weighted_flow_loss_compiles_whole():
    options = {"loss_weight": "sigmoid", "time_distribution": "logit_normal"}
    process, images = Process((450,), noise_schedule="flow", **options), torch.zeros(2, 1, 4, 4)
    given = {"stage": 0, "text": torch.ones(2, 3), "unconditional": {"text": 0}}
    losses = []
    for loss in (
        torch.compile(process.loss, fullgraph=True, dynamic=True, backend="eager"),
        process.loss,
    ):
        torch.manual_seed(0)
        losses.append(loss(lambda u, t, text: wavy_model(u, t) * text.mean(), images, **given))
    assert_close(*losses)


def test_a_network_is_tied_to_its_schedule_and_not_to_its_loss_weights():
    model = torch.nn.Conv2d(1, 1, 1)
    Process(noise_schedule="flow", loss_weight="min_snr").adopt(model)
    Process(noise_schedule="flow").check_network(model)
    with pytest.raises(ValueError, match="shift=3"):
        Process(noise_schedule="flow", shift=3).check_network(model)


@each_schedule
def test_a_process_is_a_value_with_a_short_name(name):
    process = Process(**SCHEDULES[name])
    assert {pickle.loads(pickle.dumps(process))} == {process}
    assert len(repr(process)) < 140
    assert process.prediction == {"zero_snr": "v", "flow": "flow", "edm": "edm"}.get(name, "eps")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"noise_schedule": "sigmoid"}, "linear, scaled_linear, cosine, flow, edm"),
        ({"noise_schedule": [0.01] * 500}, "1000 betas, got 500"),
        ({"noise_schedule": [0.01] * 999 + [math.nan]}, "between 0 and 1"),
        ({"noise_schedule": [0.9] * 1000}, "too large"),
        ({"beta_end": 2}, "between 0 and 1"),
        ({"shift": 3}, "shift belongs to the noise_schedule flow, not linear"),
        ({"noise_schedule": "flow", "zero_terminal_snr": True}, "zero_terminal_snr belongs"),
        ({"noise_schedule": "flow", "shift": 0}, "shift must"),
        ({"noise_schedule": "edm", "sigma_min": 100}, "must increase"),
        ({"noise_schedule": "edm", "rho": 0}, "rho must"),
        ({"snr_gamma": 1}, "belongs to the loss_weight min_snr"),
        ({"loss_weight": "min_snr", "snr_gamma": 0}, "positive"),
        ({"time_distribution": "lognormal", "time_std": 0}, "time_std"),
        ({"time_mean": 1}, "belongs to the time_distribution"),
    ],
)
def test_bad_options_name_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        Process(**options)
