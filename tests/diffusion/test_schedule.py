import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dvdp import Process

TABLE = [
    ((300, 600), 0, 1, 0.9847667, 0.0100005, 0.0100005),
    ((300, 600), 0, 150, 0.1, 0.3099534, 0.5181874),
    ((300, 600), 0, 300, 0.01, 0.6249075, 1.233928),
    ((300, 600), 1, 301, 0.9847667, 1.227788, 1.246394),
    ((300, 600), 1, 450, 0.1, 2.262025, 4.009981),
    ((300, 600), 1, 600, 0.01, 6.172346, 11.03649),
    ((300, 600), 2, 601, 1, 11.18967, 11.18967),
    ((300, 600), 2, 1000, 1, 616.1248, 616.1248),
    ((600,), 0, 600, 0.01, 4.066913, 6.135209),
    ((600,), 1, 1000, 1, 308.6794, 308.6794),
]


@pytest.mark.parametrize(("points", "stage", "t", "attenuation", "detail", "coarse"), TABLE)
def test_reference_values(points, stage, t, attenuation, detail, coarse):
    process = Process(points)
    assert process.stage_of(t) == stage
    np.testing.assert_allclose(process.schedule.signal[stage, t], [attenuation, 1], rtol=5e-7)
    np.testing.assert_allclose(process.schedule.noise[stage, t], [detail, coarse], rtol=5e-7)


@pytest.mark.parametrize(
    ("curve", "quarter_way"),
    [("exp", 0.5), ("linear", 0.765625), ("cosine", 0.0625 + 0.9375 * (2 + 2**0.5) / 4)],
)
def test_attenuation_curves(curve, quarter_way):
    detail = Process((200, 600), attenuation=curve, lambda_min=1 / 16).schedule.signal[1, :, 0]
    np.testing.assert_allclose(detail[[0, 200, 300, 600]], [1, 1, quarter_way, 1 / 16])


def test_subspace_diffusion_without_adaptation_has_ddpm_noise():
    plain = Process(()).schedule.noise[0]
    for noise in Process(lambda_min=1, noise_adaptation=False).schedule.noise:
        np.testing.assert_allclose(noise, plain, rtol=1e-12)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    points=st.sets(st.integers(1, 999), max_size=4).map(sorted),
    curve=st.sampled_from(["exp", "linear", "cosine"]),
    lambda_min=st.floats(1e-4, 1),
    adaptation=st.booleans(),
)
def test_chained_markov_steps_give_the_marginal(points, curve, lambda_min, adaptation):
    schedule = Process(points, "eps", curve, lambda_min, adaptation).schedule
    stage, mean, variance = 0, np.ones(2), np.zeros(2)
    chained = []
    for t in range(1, 1001):
        ratio = schedule.signal[stage, t] / schedule.signal[stage, t - 1]
        added = schedule.noise[stage, t, 1] ** 2 - schedule.noise[stage, t - 1, 1] ** 2
        mean, variance = ratio * mean, ratio**2 * variance + added
        chained.append((mean, variance**0.5))
        if t in points:  # D keeps the coarse band, which holds both bands of the next stage
            stage, mean, variance = stage + 1, mean[[1, 1]], variance[[1, 1]]
    own = schedule.stage_at[1:], np.arange(1, 1001)
    tables = np.stack([schedule.signal[own], schedule.noise[own]], 1)
    np.testing.assert_allclose(chained, tables, rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"turning_points": (600, 300)}, ValueError, "must increase"),
        ({"turning_points": (300, 300)}, ValueError, "must increase"),
        ({"turning_points": (0,)}, ValueError, "between 1 and 999"),
        ({"turning_points": (1000,)}, ValueError, "between 1 and 999"),
        ({"turning_points": (0.5,)}, TypeError, "turning_points"),
        ({"turning_points": 600}, TypeError, "sequence of integers"),
        ({"attenuation": "cubic"}, ValueError, "exp, linear, cosine"),
        ({"lambda_min": 0}, ValueError, "lambda_min"),
        ({"lambda_min": 1e-200}, ValueError, "lambda_min"),
        ({"lambda_min": float("nan")}, ValueError, "lambda_min"),
        ({"prediction": "score"}, ValueError, "eps, v"),
    ],
)
def test_bad_options_name_the_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        Process(**options)
