import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from dvdp import SAMPLERS, Process
from dvdp.diffusion.solvers import Step, Transition, time_grid
from gaussian import (
    SIDE,
    band_projections,
    down_matrix,
    exact_denoiser,
    gain_matrix,
    image_covariance,
    marginal,
)


def randn(count, side, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 1, side, side, generator=generator, dtype=torch.float64)


def walk(moves, model, u, noise_of):
    history = None
    for move in moves:
        if isinstance(move, Step):
            output = model(u, torch.full((len(u),), move.t - 1))
            u, history = move.apply(u, output, history, noise=noise_of(move.t, u.shape[-1]))
        else:
            u = move.apply(u, noise=noise_of(move.t, 2 * u.shape[-1]))
    return u


def basis(side):
    return torch.eye(side**2, dtype=torch.float64).view(-1, 1, side, side)


def step_from(process, t, s, **options):
    times = sorted({1000, *process.turning_points, t, s} - {0}, reverse=True)
    moves = process.plan("ddpm", times, clip=False, **options)
    return next(move for move in moves if isinstance(move, Step) and move.t == t)


@pytest.mark.parametrize(
    ("t", "s"), [(2, 1), (300, 299), (250, 40), (301, 300), (600, 450), (1000, 600)]
)
def test_ddpm_step_is_gaussian_conditioning(t, s):
    process = Process()
    stage = process.stage_of(t)
    side = SIDE >> stage
    (a_t, b_t), (a_s, b_s) = marginal(process, stage, t), marginal(process, stage, s)
    forward = a_t @ torch.linalg.pinv(a_s)
    cross = b_s @ b_s @ forward.T
    weight = cross @ torch.linalg.inv(b_t @ b_t)

    image, eps = randn(1, SIDE, 0).flatten(), randn(1, side, 1)
    u = (a_t @ image + b_t @ eps.flatten()).view_as(eps)
    mean = a_s @ image + weight @ b_t @ eps.flatten()
    covariances = {
        "posterior": b_s @ b_s - weight @ cross.T,
        "forward": b_t @ b_t - forward @ cross,
    }
    for variance, covariance in covariances.items():
        step = step_from(process, t, s, variance=variance)
        assert_close(step.apply(u, eps, noise=0 * u)[0].flatten(), mean)
        spread = step.apply(0 * basis(side), 0 * basis(side), noise=basis(side))[0].flatten(1)
        assert_close(spread.T @ spread, covariance, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("stage", [0, 1])
def test_transition_restores_the_marginal_but_for_the_lost_detail(stage):
    process, side = Process(), SIDE >> stage
    move = next(m for m in process.plan() if isinstance(m, Transition) and m.stage == stage)
    (a, b), (small_a, small_b) = (marginal(process, k, move.t) for k in (stage, stage + 1))
    zeros = torch.zeros(side**2 // 4, 1, side, side, dtype=torch.float64)
    grow = move.apply(basis(side // 2), noise=zeros).flatten(1).T
    zeros = torch.zeros(side**2, 1, side // 2, side // 2, dtype=torch.float64)
    spread = move.apply(zeros, noise=basis(side)).flatten(1).T
    assert_close(grow @ small_a, gain_matrix((0, 1), side) @ a)
    assert_close(grow @ small_b @ small_b @ grow.T + spread @ spread.T, b @ b)


def test_transition_noise_has_a_singular_covariance():
    move = next(move for move in Process().plan() if isinstance(move, Transition))
    blocks = move.apply(torch.zeros(100_000, 1, 1, 1), key=torch.tensor([1, 0])).flatten(1)
    blocks = blocks / move.noise_std
    assert blocks.sum(1).abs().max() < 1e-5
    assert_close(blocks.T.cov(), torch.eye(4) - 0.25, rtol=0, atol=0.012)


def textbook_sample(process, model, sampler, eta, times, u, noise_of):
    """The samplers as docs/method.md writes them: on x, with dense matrices, and with clipping."""
    schedule = process.schedule

    def scale(gain, x):
        return (x.flatten(1) @ gain_matrix(gain, x.shape[-1])).view_as(x)

    x, previous = scale(schedule.norm[-1, 1000], u), None
    for t, s in pairwise(times):
        k = sum(t > point for point in process.turning_points)
        signal, noise, norm = schedule.signal[k], schedule.noise[k], schedule.norm[k]
        z = noise_of(t, x.shape[-1])
        eps = model(scale(1 / norm[t], x), torch.tensor([t - 1]))
        if process.prediction == "v":
            eps = scale(2**k * signal[t] / norm[t], eps) + scale(noise[t] / norm[t] ** 2, x)
        attenuated = (x - scale(noise[t], eps)).clamp(-(2**k), 2**k)
        x0, eps = scale(1 / signal[t], attenuated), scale(1 / noise[t], x - attenuated)
        q = (noise[s] / signal[s]) / (noise[t] / signal[t])
        if sampler.startswith("dpm++"):
            h, blend = torch.tensor(q).log().neg(), x0
            if previous is not None and s > 0:
                blend = x0 + scale(h / (2 * previous[0]), x0 - previous[1])
            previous = h, x0
            if sampler == "dpm++":
                x = scale(noise[s] / noise[t], x) + scale(signal[s] * (1 - q), blend)
            else:
                x = scale(noise[s] / noise[t] * q, x) + scale(signal[s] * (1 - q**2), blend)
                x = x + scale(noise[s] * (1 - q**2) ** 0.5, z)
        else:
            in_window = 225 <= t <= 450 or 525 <= t <= 800
            level = {"ddpm": 1, "ddim": eta, "ddim*": in_window}[sampler]
            v = level**2 * noise[s] ** 2 * (1 - q**2)
            x = scale(signal[s], x0) + scale((noise[s] ** 2 - v) ** 0.5, eps) + scale(v**0.5, z)
        if s in process.turning_points:
            side, previous = 2 * x.shape[-1], None
            x = (x.flatten(1) @ down_matrix(side)).view(-1, 1, side, side)
            x = x + scale((schedule.noise[k - 1, s, 0], 0), noise_of(s, side))
    return x.clamp(-1, 1)


@pytest.mark.parametrize("prediction", ["eps", "v"])
@pytest.mark.parametrize(("sampler", "eta"), [*((name, 0.0) for name in SAMPLERS), ("ddim", 0.4)])
def test_samplers_follow_their_formulas(sampler, eta, prediction):
    process = Process(prediction=prediction)
    times = [1000, 801, 800, 700, 600, 525, 524, 451, 450, 300, 225, 224, 90, 20]

    def noise_of(t, side):
        return randn(3, side, t)

    model, u = exact_denoiser(process, 16 * image_covariance()), randn(3, 2, 0)
    result = walk(process.plan(sampler, times, eta=eta), model, u, noise_of)
    assert_close(result, textbook_sample(process, model, sampler, eta, [*times, 0], u, noise_of))
    assert 0.02 < (result.abs() > 0.99).double().mean() < 0.9  # the clip acts, but not everywhere


@pytest.mark.parametrize(
    ("sampler", "steps", "options"),
    [
        ("ddpm", 1000, {}),
        ("ddim", 400, {"prediction": "v"}),
        ("ddim*", 500, {"attenuation": "cosine"}),
        ("dpm++", 80, {"attenuation": "linear", "turning_points": (600,)}),
        ("dpm++", 80, {"turning_points": ()}),
        ("dpm++sde", 120, {"prediction": "v"}),
        ("dpm++sde", 120, {"noise_adaptation": False}),
    ],
)
def test_exact_denoiser_returns_the_covariance_in_every_band(sampler, steps, options):
    process, covariance = Process(**options), image_covariance()
    images = process.sample(
        exact_denoiser(process, covariance),
        (6000, 1, SIDE, SIDE),
        sampler=sampler,
        steps=steps,
        grid="quadratic",
        seed=0,
        clip=False,
    )
    found = images.flatten(1).double().T.cov()
    for band in band_projections():
        # Three standard errors in the coarsest band, which has the fewest dimensions, are 3.5%.
        assert_close((band @ found).trace(), (band @ covariance).trace(), rtol=0.04, atol=0)
    assert (found - covariance).abs().max() < 0.02


@pytest.mark.parametrize(("sampler", "order"), [("ddim", 1), ("dpm++", 2)])
def test_order_of_convergence(sampler, order):
    process = Process()
    model = exact_denoiser(process, image_covariance())

    def solve(name, steps):
        moves = process.plan(name, steps, grid="quadratic", clip=False)
        return walk(moves, model, randn(4, 2, 0), lambda t, side: randn(4, side, t))

    exact = solve("dpm++", 1000)
    coarse, fine = ((solve(sampler, steps) - exact).norm() for steps in (25, 100))
    assert math.log(coarse / fine, 4) == pytest.approx(order, abs=0.35)


@pytest.mark.parametrize("prediction", ["eps", "v"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_clip_follows_the_stage(sampler, prediction):
    process = Process(prediction=prediction)
    model = exact_denoiser(process, 0 * image_covariance(), mean=0.9)
    states = []
    images = process.sample(
        model, (500, 1, SIDE, SIDE), sampler=sampler, steps=12, seed=0, callback=states.append
    )
    assert_close(images, torch.full_like(images, 0.9), rtol=0, atol=1e-4)
    # The last step alone would give 0.9, so look at the state as it leaves stage 1 too.
    grown = next(state for state in states if state.stage == 0)
    assert grown.u.mean().item() == pytest.approx(0.9 / math.hypot(1, 1.233928), abs=0.015)


@pytest.mark.parametrize("grid", ["uniform", "quadratic"])
def test_every_step_count(grid):
    schedule = Process().schedule
    for steps in range(3, 1001):
        times = time_grid(schedule, steps, grid)
        assert len(times) == steps + 1
        assert all(t > s for t, s in pairwise(times))
        assert {1000, 600, 300, 0} <= set(times)
        assert (times[0], times[-1]) == (1000, 0)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    points=st.sets(st.integers(1, 999), max_size=4).map(sorted),
    steps=st.integers(5, 1000),
    grid=st.sampled_from(["uniform", "quadratic"]),
    sampler=st.sampled_from(SAMPLERS),
)
def test_any_plan_is_one_unbroken_path(points, steps, grid, sampler):
    moves = Process(points).plan(sampler, steps, grid=grid)
    assert [move.t for move in moves if isinstance(move, Transition)] == points[::-1]
    path = [move for move in moves if isinstance(move, Step)]
    assert len(path) == steps
    assert [step.t for step in path] + [0] == [1000] + [step.s for step in path]
    gains = [
        (*s.x_gain, *s.signal_gain, *(s.noise_gain or ()), *(s.history_gain or ())) for s in path
    ]
    assert all(math.isfinite(value) for gain in gains for value in gain)


def test_grid_spacing():
    assert time_grid(Process().schedule, 10, "uniform") == tuple(range(1000, -1, -100))
    squares = tuple(10 * i**2 for i in range(10, -1, -1))
    assert time_grid(Process((360,)).schedule, 10, "quadratic") == squares


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"steps": 2}, ValueError, "between 3"),
        ({"steps": 1001}, ValueError, "and 1000"),
        ({"steps": 2.5}, TypeError, "steps"),
        ({"steps": [1000, 500, 300]}, ValueError, "each turning point"),
        ({"steps": [300, 600, 1000]}, ValueError, "must fall"),
        ({"steps": []}, ValueError, "between 1 and 1000"),
        ({"sampler": "euler"}, ValueError, "ddpm, ddim"),
        ({"grid": "log"}, ValueError, "uniform, quadratic"),
        ({"sampler": "ddim", "eta": 2}, ValueError, "eta must be"),
        ({"sampler": "dpm++", "eta": 1}, ValueError, "belongs to the sampler ddim"),
        ({"sampler": "ddim", "variance": "forward"}, ValueError, "belongs to the sampler ddpm"),
    ],
)
def test_bad_options_name_the_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        Process().plan(**options)
