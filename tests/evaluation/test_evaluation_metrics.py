import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist

from dvdp.evaluation import metrics as evaluation_metrics
from dvdp.evaluation.metrics import compare, frechet_distance, kernel_distance, precision_recall

pytest.importorskip("torchmetrics")


def normal(count, size, seed=0):
    return torch.randn(count, size, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(params=[(23, 23), (9, 30), (30, 16)], ids=str)
def sets(request, monkeypatch):
    monkeypatch.setitem(evaluation_metrics._TILE, "cpu", 7)
    return normal(request.param[0], 5), 1.5 * normal(request.param[1], 5, seed=1) + 0.5


def test_two_known_normals_are_8_apart():
    x = normal(100, 4).double()
    x = torch.linalg.qr(x - x.mean(0)).Q * 99**0.5  # exactly N(0, I)
    assert frechet_distance(x, 2 * x + 1) == pytest.approx(8)


def test_frechet_distance_equals_the_matrix_root(sets):
    x, y = (z.double().numpy() for z in sets)
    a, b = np.cov(x.T), np.cov(y.T)
    expected = np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(a + b - 2 * sqrtm(a @ b).real)
    assert frechet_distance(*sets) == pytest.approx(expected)


@pytest.mark.parametrize("count", [4, 50, 600])
def test_a_set_against_itself(count):
    x = 3 * normal(count, 96) + 1
    scores = compare(x, x.clone())
    assert 0 <= scores["frechet"] < 1e-9
    assert scores["kid"] == pytest.approx(0, abs=1e-9)
    assert (scores["precision"], scores["recall"]) == (1, 1)


def test_kid_and_its_error_equal_a_literal_jackknife(sets):
    x, y = ([*enumerate(z.double().numpy())] for z in sets)

    def mean_kernel(a, b):
        return np.mean([(u @ v / 5 + 1) ** 3 for i, u in a for j, v in b if i != j])

    def kid(a, b):
        return mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b)

    variance = sum(
        (len(a) - 1) * np.var([kid(a[:i] + a[i + 1 :], b) for i in range(len(a))])
        for a, b in ((x, y), (y, x))
    )
    assert kernel_distance(*sets) == pytest.approx((kid(x, y), variance**0.5))


def test_kid_equals_that_of_torchmetrics_but_for_the_pairs_of_equal_index():
    from torchmetrics.image.kid import poly_mmd

    x, y = normal(1000, 16), normal(1000, 16, seed=1) + 0.5
    assert kernel_distance(x, y)[0] == pytest.approx(float(poly_mmd(x, y)), rel=1e-3)


@pytest.mark.parametrize("shift", [0, 0.5])
def test_the_standard_error_is_the_spread_over_new_draws(shift):
    draws = [(normal(100, 8, 2 * i), normal(150, 8, 2 * i + 1) + shift) for i in range(300)]
    kids, errors = np.array([kernel_distance(x, y) for x, y in draws]).T
    # A jackknife counts the second-order part twice, and for equal distributions that is all.
    expected = 1 if shift else 2**0.5
    assert np.sqrt(np.mean(errors**2)) / kids.std() == pytest.approx(expected, rel=0.15)
    assert shift or abs(kids.mean()) < 3 * kids.std() / 300**0.5


def test_precision_and_recall_equal_the_dense_definition(sets):
    def inside(points, centres):
        radii = np.sort(cdist(centres, centres), 1)[:, 3]
        return (cdist(points, centres) <= radii).any(1).mean()

    assert precision_recall(*sets) == pytest.approx((inside(*sets), inside(*sets[::-1])))


def test_a_collapsed_model_is_precise_and_has_no_recall():
    reference = normal(100, 8)
    assert precision_recall(reference[:1].repeat(50, 1), reference) == (1, 0.01)


def test_no_matrix_of_all_pairs_is_made():
    x, y = normal(2000, 4), normal(2000, 4, seed=1)
    with torch.profiler.profile(profile_memory=True) as profile:
        compare(x, y)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 2000**2
